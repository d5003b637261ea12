"""Lets a step or a prediction take a frozen backbone's features as given.

They are looked up by the identity of the images' array. A method that changes the images first, as
by a turn, therefore finds none, and runs the backbone.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax

_KNOWN: contextvars.ContextVar[tuple[Any, Any]] = contextvars.ContextVar("known")
_IS_PROBING = contextvars.ContextVar("is probing", default=False)


class _Asked(Exception):
    """Ends a trace as soon as its answer is clear."""


@contextlib.contextmanager
def knowing(images: jax.Array, features: jax.Array | None) -> Iterator[None]:
    token = _KNOWN.set((images, features))
    try:
        yield
    finally:
        _KNOWN.reset(token)


def known_features(images: jax.Array) -> jax.Array | None:
    """Returns [B, D] if these very uint8 images' features were given."""
    theirs, features = _KNOWN.get((None, None))
    if images is theirs and _IS_PROBING.get():
        raise _Asked
    return features if images is theirs else None


def asks_for_features(function: Callable[..., Any], *inputs: Any) -> bool:
    """Whether `function` would use the features that it passes to `knowing`."""
    token = _IS_PROBING.set(True)
    try:
        jax.eval_shape(lambda *inputs: function(*inputs), *inputs)  # anew, past JAX's cache
    except _Asked:
        return True
    finally:
        _IS_PROBING.reset(token)
    return False
