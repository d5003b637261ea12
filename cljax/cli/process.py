"""What the command sets up for its whole process, and for each worker of a sweep."""

import atexit
import gc
import logging
import os
import sys
from typing import Any

from cljax.backends.allocator import keep_freed_memory
from cljax.io.storage import cache_dir


def prepare_process() -> None:
    _configure_logging()
    _keep_compilations()
    keep_freed_memory()
    _collect_garbage_rarely()


def _collect_garbage_rarely() -> None:
    """Importing and tracing make millions of objects that stay, which Python would visit often."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def _keep_compilations() -> None:
    """Turns on JAX's persistent cache. JAX reads these when it is imported, which is later."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.fspath(cache_dir() / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("cljax: %(message)s"))
    logger = logging.getLogger("cljax")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    # Orbax logs each failure with a traceback before raising it, and cljax reports it anyway.
    logging.getLogger("absl").disabled = True
    sys.unraisablehook = _report_unraisable


def _report_unraisable(
    event: "sys.UnraisableHookArgs", default: Any = sys.__unraisablehook__
) -> None:
    """After a failed save, each of Orbax's pending writes finds its event loop closed."""
    if str(event.exc_value) != "Event loop is closed":
        default(event)
