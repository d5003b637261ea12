"""The rate of large matrix products, measured alike for JAX and for PyTorch."""

import timeit
from collections.abc import Callable

_TRIES = 12


def matrix_side(platform: str) -> int:
    return 2048 if platform == "cpu" else 8192


def best_rate(multiply: Callable[[], object], side: int) -> float:
    """Returns FLOP/s. The best try counts, because a floor is what the machine can do."""
    return 2 * side**3 / min(timeit.repeat(multiply, number=1, repeat=_TRIES))
