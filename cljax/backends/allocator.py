"""Has glibc keep freed memory, which a training step on a CPU will soon ask for again."""

import ctypes
import platform
import sys

from cljax.backends.plugins import has_accelerator_plugin

# From <malloc.h>.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Spares each compiled call the page faults of its temporaries. Call it before JAX starts.

    It holds for the whole process. XLA allocates from its own threads, and only the main arena
    keeps large blocks, so all threads share that one. An accelerator's host would gain nothing.
    """
    if sys.platform != "linux" or has_accelerator_plugin():
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_ARENA_MAX, 1)
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Gives back what is free now, such as the compiler's, which no step will ask for."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
