"""Cheap random bits, for where a step needs millions of them or must repeat them by row."""

import jax
import jax.numpy as jnp


def _mix(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser (Appleby), a bijection in which each bit affects all others."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def hashed_bits(key: jax.Array, counters: jax.Array) -> jax.Array:
    """Returns 32 bits for each integer counter, as a function of the key and that counter alone."""
    first, second = jax.random.bits(key, (2,))
    return _mix(_mix(counters.astype(jnp.uint32) + first) ^ second)
