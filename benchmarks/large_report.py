"""Times `cljax report` over 200 runs.

    python -m benchmarks.large_report

The runs are copies of one short real run of 20 tasks, under 40 settings and 5 seeds, with noise on
their accuracies. Only the report's time means anything.
"""

import itertools
import json
import tempfile
from pathlib import Path

import numpy as np

import cljax
from benchmarks.measure import measure
from cljax.config import resolve

METHODS = ("er", "der", "derpp", "er_ace", "agem", "co2l", "tarc", "tarc_plus")
BUFFERS, SEEDS = (100, 200, 500, 1000, 5120), range(5)
SHORT = {"scenario.num_tasks": 20, "train.max_steps": 2}


def write_runs(real: Path, root: Path) -> None:
    random = np.random.default_rng(0)
    results = json.loads((real / "results.json").read_bytes())
    calibration = (real / "analyses/calibration.json").read_bytes()
    for method, buffer, seed in itertools.product(METHODS, BUFFERS, SEEDS):
        fields = SHORT | {"method.buffer_size": buffer, "seed": seed}
        config = resolve(cljax.load_config(method, fields)).to_dict()
        matrix = results["accuracy_matrix"] + random.uniform(0, 10, (20, 20))
        own = {"accuracy_matrix": matrix.tolist(), "final_accuracy": matrix[-1].mean()}
        folder = root / f"{method}-{buffer}-{seed}"
        (folder / "analyses").mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "results.json").write_text(json.dumps(results | own | {"config": config}))
        (folder / "analyses/calibration.json").write_bytes(calibration)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        real, root = Path(scratch, "real"), Path(scratch, "runs")
        flags = [f"--config.{path}={value}" for path, value in SHORT.items()]
        measure("train", "--config=er", f"--workdir={real}", *flags)
        measure("analyze", real, "--only=calibration")
        write_runs(real, root)
        count = len(list(root.iterdir()))
        report = measure("report", root)
        megabytes = (root / "report.html").stat().st_size / 1e6
    print(f"{count} runs: {report}; a page of {megabytes:.1f} MB")


if __name__ == "__main__":
    main()
