"""Measures the time and peak memory of a whole run, from a cold start.

    python -m benchmarks.whole_run --config configs/tarc.py:rot_mnist

It takes the arguments of `cljax train`, other than --workdir.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import measure

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workdir:
        measurement = measure("train", *sys.argv[1:], "--workdir", workdir)
        results = json.loads(Path(workdir, "results.json").read_bytes())
    print(f"{results['final_accuracy']:.2f}% in {measurement}; by phase: {results['seconds']}")
