"""Keeps LAPACK's threads from taking XLA's cores."""

import contextlib
import functools
from collections.abc import Iterator

import scipy.linalg  # noqa: F401  JAX takes LAPACK from SciPy, and only a loaded library is found
from threadpoolctl import ThreadpoolController

_pools = functools.cache(ThreadpoolController)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """After even a small QR, OpenBLAS's idle threads spin for longer than a training step takes."""
    with _pools().limit(limits=1, user_api="blas"):
        yield
