"""Addressed randomness: every draw is a function of the seed and of where it is used."""

import zlib

import numpy as np


def address(name: str) -> int:
    """Returns a number for `name` that is the same in every process, unlike `hash`."""
    return zlib.crc32(name.encode()) >> 1


def generator(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    """Returns the host's generator for one purpose, such as the shuffle of one epoch."""
    return np.random.default_rng([seed, address(purpose), *indices])
