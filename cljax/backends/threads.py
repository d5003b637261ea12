"""Keeps LAPACK's threads from taking XLA's cores."""

import contextlib
import functools
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController


@functools.cache
def _pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  JAX takes LAPACK from it, and only a loaded library is found

    return ThreadpoolController()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """After even a small QR, OpenBLAS's idle threads spin for longer than a training step takes."""
    with _pools().limit(limits=1, user_api="blas"):
        yield
