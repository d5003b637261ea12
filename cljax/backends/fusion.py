"""Hints to XLA that change no value."""

import jax
import jax.numpy as jnp


def computed_once(values: jax.Array) -> jax.Array:
    """Returns `values`, which are then stored rather than computed anew wherever they are read.

    On a CPU, XLA would repeat a whole random draw for each pixel that it applies to. It drops
    `optimization_barrier` before it decides that, but it never repeats a reduction.
    """
    return jax.lax.platform_dependent(values, cpu=_as_reduction, default=lambda values: values)


def only_after(key: jax.Array, *values: jax.Array) -> jax.Array:
    """Returns `key`, which XLA then takes to depend on the floats `values`.

    XLA copies an array that a step both reads and writes, unless the write depends on the read.
    """
    total = sum(value.ravel()[0] for value in values)
    never = (total < 0) & (total > 0)
    return jax.random.wrap_key_data(jax.random.key_data(key) + never, impl=jax.random.key_impl(key))


def _as_reduction(values: jax.Array) -> jax.Array:
    padded = jnp.where(jnp.arange(2) == 0, values[..., None], jnp.zeros((), values.dtype))
    return padded.sum(axis=-1, dtype=values.dtype)
