"""Runs a command in a process of its own, and measures it."""

import dataclasses
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mb: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.peak_mb:.0f} MB"


def measure(*arguments: object) -> Measurement:
    """Runs `cljax`. The time includes start-up and compilation."""
    return measure_command([sys.executable, "-m", "cljax.main", *map(str, arguments)])


def measure_command(command: Sequence[str], exit_code: int = 0, **options: Any) -> Measurement:
    """`options` go to `Popen`.

    The memory is the peak resident set. Linux counts the caller's in it, so keep the caller small.
    """
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != exit_code:
        raise subprocess.CalledProcessError(process.returncode, command)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measurement(time.perf_counter() - began, peak_bytes / 1e6, output)
