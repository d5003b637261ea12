"""A hint to XLA's CPU backend."""

import jax
import jax.numpy as jnp


def computed_once(values: jax.Array) -> jax.Array:
    """Returns `values`, which are then stored rather than computed anew wherever they are read.

    On a CPU, XLA would repeat a whole random draw for each pixel that it applies to. It drops
    `optimization_barrier` before it decides that, but it never repeats a reduction.
    """
    return jax.lax.platform_dependent(values, cpu=_as_reduction, default=lambda values: values)


def _as_reduction(values: jax.Array) -> jax.Array:
    padded = jnp.where(jnp.arange(2) == 0, values[..., None], jnp.zeros((), values.dtype))
    return padded.sum(axis=-1, dtype=values.dtype)
