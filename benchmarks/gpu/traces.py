"""Sums a stage's profile by kernel."""

import collections
import re
from pathlib import Path

from jax.profiler import ProfileData

# The first pattern that a kernel's name matches gives its kind.
_KINDS = {
    "layout changes": r"nchwToNhwc|nhwcToNchw|transpose|Padding",
    "convolutions": r"cudnn|conv(?!ert)|fprop|dgrad|wgrad|winograd|fft",
    "matrix products": r"gemm|gemv|cublas|cutlass|nvjet|splitK",
    "reductions": r"reduce",
    "copies": r"(?i)memcpy|memset",
    "elementwise": r"",
}


def kernel_seconds(stage_folder: Path) -> collections.Counter[str]:
    """Returns the time that a GPU spent in each kernel. A CPU's trace has none."""
    seconds = collections.Counter[str]()
    for path in stage_folder.rglob("*.xplane.pb"):
        for plane in ProfileData.from_file(str(path)).planes:
            for line in plane.lines if plane.name.startswith("/device:GPU") else ():
                for event in line.events if line.name.startswith("Stream") else ():
                    seconds[event.name] += event.duration_ns / 1e9
    return seconds


def by_kind(seconds: collections.Counter[str]) -> collections.Counter[str]:
    kinds = collections.Counter[str]()
    for name, time in seconds.items():
        kinds[next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name))] += time
    return kinds
