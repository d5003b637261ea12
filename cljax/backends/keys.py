"""Addressed JAX keys, over a counter-based generator that is cheap on every backend.

On a CPU, JAX's default Threefry is a loop, slow both to compile and to run, and Philox does not
compile for several devices in JAX 0.10. This generator is for sampling, and is not cryptographic.
Some of `jax.random` accepts only Threefry, so a method is always handed a standard key, and the
built-in steps make it a `fast_key` themselves.
"""

import math
from collections.abc import Sequence

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np

from cljax.backends.randomness import address

# Arbitrary, but distinct, so that a key's draws, splits and folds are unrelated.
_ROOT = np.array([0x243F6A88, 0x85A308D3], np.uint32)
_SPLIT = np.array([0x13198A2E, 0x03707344], np.uint32)
_FOLD = np.array([0xA4093822, 0x299F31D0], np.uint32)


def _mix(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser (Appleby), a bijection in which each bit affects all others."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _hash(counters: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    return _mix(_mix(counters.astype(jnp.uint32) + first) ^ second)


def _counters(shape: Sequence[int]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


@jax.jit
def _children(words: jax.Array, numbers: jax.Array | int, salt: np.ndarray) -> jax.Array:
    """Maps a key's two words and `numbers` [...] to new keys' words [..., 2]."""
    return _hash(jnp.asarray(numbers)[..., None], words, words[::-1] ^ salt)


def _random_bits(words: jax.Array, width: int, shape: Sequence[int]) -> jax.Array:
    if width == 64:
        return jax.lax.bitcast_convert_type(_random_bits(words, 32, (*shape, 2)), jnp.uint64)
    return _hash(_counters(shape), words[0], words[1]).astype(f"uint{width}")


_GENERATOR = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _children(_ROOT, seed, _FOLD),
    split=lambda words, shape: _children(words, _counters(shape), _SPLIT),
    random_bits=_random_bits,
    fold_in=lambda words, number: _children(words, number, _FOLD),
    name="cljax",
    tag="cljax",
)


def addressed_key(seed: jax.Array, *path: jax.Array | int | str) -> jax.Array:
    """Returns the standard key at an address such as (task, stage name, step)."""
    key = jax.random.key(seed, impl=_GENERATOR)  # type: ignore[arg-type]
    for part in path:
        key = jax.random.fold_in(key, address(part) if isinstance(part, str) else part)
    return standard_key(key)


def standard_key(key: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(jax.random.key_data(key)[..., -2:], impl="threefry2x32")


def fast_key(key: jax.Array) -> jax.Array:
    """Returns a key with the same bits, whose splits and draws use the cheap generator."""
    return jax.random.wrap_key_data(jax.random.key_data(key)[..., -2:], impl=_GENERATOR)  # type: ignore[arg-type]


def split(key: jax.Array, count: int = 2) -> jax.Array:
    """Splits any key into fast ones."""
    return jax.random.split(fast_key(key), count)


def hashed_bits(key: jax.Array, counters: jax.Array) -> jax.Array:
    """Returns 32 bits for each integer counter, as a function of the key and that counter alone."""
    return _hash(counters, *jax.random.bits(key, (2,)))
