"""Runs any Linen or NNX module as a backbone: in the right mode and type, and with the mask."""

import contextvars
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from cljax.backends.keys import standard_key
from cljax.errors import UserError

# The usual names of the mode, and the value that each has in training.
_MODES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
_MASK: contextvars.ContextVar[jax.Array | None] = contextvars.ContextVar("mask")


def parameters_of(module: Any) -> list[str]:
    return list(inspect.signature(module.__call__).parameters)


def takes_mask(module: nn.Module) -> bool:
    """Whether it is called as `(inputs, mask, train)`, and so needs no help."""
    return parameters_of(module)[1:3] == ["mask", "train"]


def _modes(module: Any, train: bool) -> dict[str, bool]:
    return {name: _MODES[name] == train for name in parameters_of(module) if name in _MODES}


def _row_mask(mask: jax.Array | None, inputs: jax.Array) -> jax.Array | None:
    if mask is None or len(inputs) % len(mask):
        return None
    return mask.repeat(len(inputs) // len(mask)).reshape(-1, *(1,) * (inputs.ndim - 1))


def call_linen(module: nn.Module, images: jax.Array, mask: jax.Array | None, train: bool) -> Any:
    """Passes the mode under the module's own name for it, and settles it in layers that lack it."""

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module  # a bound copy, so the user's module does not change
        if context.method_name != "__call__":
            return call(*args, **kwargs)
        if getattr(layer, "dtype", False) is None:
            object.__setattr__(layer, "dtype", images.dtype)
        if isinstance(layer, nn.BatchNorm | nn.Dropout):
            flag = "deterministic" if isinstance(layer, nn.Dropout) else "use_running_average"
            is_fixed = getattr(layer, flag) or kwargs.get(flag) or any(args[1:2])
            object.__setattr__(layer, flag, None)
            args, kwargs = args[:1], kwargs | {flag: bool(is_fixed) or not train}
        if isinstance(layer, nn.BatchNorm) and args and kwargs.get("mask") is None:
            kwargs["mask"] = _row_mask(mask, args[0])
        return call(*args, **kwargs)

    for name in _MODES.keys() & vars(module).keys():  # the mode as an attribute
        object.__setattr__(module, name, _MODES[name] == train)
    with nn.intercept_methods(intercept):
        return module(images, **_modes(module, train))


def as_linen(module: Any) -> nn.Module:
    """Returns a Linen module as it is. An NNX module's weights become the initial ones."""
    if isinstance(module, nn.Module):
        return module
    from flax import nnx  # slow to import

    if not isinstance(module, nnx.Module):
        raise UserError(f"The network is {module!r}. Give an instance of a Linen or NNX module.")

    class MaskedBatchNorm(nnx.BatchNorm):
        def __call__(self, x: jax.Array, *args: Any, mask: Any = None, **kwargs: Any) -> Any:
            mask = _row_mask(_MASK.get(), x) if mask is None else mask
            return super().__call__(x, *args, mask=mask, **kwargs)

    graph, *states = nnx.split(module, nnx.Param, nnx.RngState, ...)
    params, _, others = (dict(nnx.to_flat_state(state)) for state in states)

    def named(flat: dict[Any, Any]) -> Any:
        return unflatten_dict({tuple(map(str, path)): v[...] for path, v in flat.items()})

    def held(flat: dict[Any, Any], values: Any) -> Any:
        values = flatten_dict(values)
        return nnx.from_flat_state({path: values[tuple(map(str, path))] for path in flat})

    class FromNNX(nn.Module):
        @nn.compact
        def __call__(self, images: jax.Array, mask: jax.Array | None, train: bool) -> Any:
            weights, statistics = (
                {k: self.variable(kind, k, lambda v=v: v) for k, v in named(flat).items()}
                for kind, flat in (("params", params), ("batch_stats", others))
            )
            live = nnx.merge(graph, *states, copy=True)
            for flat, variables in ((params, weights), (others, statistics)):
                nnx.update(live, held(flat, {k: v.value for k, v in variables.items()}))
            live.train() if train else live.eval()
            for _, layer in nnx.iter_modules(live):
                if type(layer) is nnx.BatchNorm:
                    object.__setattr__(layer, "__class__", MaskedBatchNorm)
                if getattr(layer, "dtype", False) is None:
                    layer.dtype = images.dtype  # type: ignore[attr-defined]
            key = standard_key(self.make_rng("dropout") if train else jax.random.key(0))
            for index, stream in enumerate(nnx.to_flat_state(nnx.state(live, nnx.RngKey)).leaves):
                keys = jax.random.split(jax.random.fold_in(key, index), stream.size)
                stream[...] = keys.reshape(stream.shape)
            options: dict[str, Any] = _modes(live, train)
            if "rngs" in parameters_of(live):
                options["rngs"] = nnx.Rngs(key)
            _MASK.set(mask)
            features = live(images, **options)
            _MASK.set(None)
            if train:
                updated = nnx.state(live, nnx.Not((nnx.Param, nnx.RngState)))
                for name, value in named(dict(nnx.to_flat_state(updated))).items():
                    statistics[name].value = jax.tree.map(jnp.asarray, value)
            return features

    return FromNNX()
