"""Measures the time of a step in each stage of a config's first task, compilation apart.

python -m benchmarks.step_time s2c2il:cifar10
"""

import argparse
import statistics
import time
from collections import defaultdict

import cljax
from cljax.config import resolve
from cljax.training.experiment import prepare
from cljax.training.loop import Loop, Position


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--steps", type=int, default=21)
    arguments = parser.parse_args()
    fields = {"train.max_steps": arguments.steps, "run.log_steps": 5}
    config = resolve(cljax.load_config(arguments.config, fields))
    experiment = prepare(config)
    loop = Loop(experiment.programs, config, experiment.lessons, experiment.programs.init())
    milliseconds, last = defaultdict(list), time.perf_counter()
    for chunk in loop.learn(experiment.lessons[0], Position()):
        milliseconds[chunk.stage_name].append(1000 * (time.perf_counter() - last) / chunk.steps)
        last = time.perf_counter()
    for stage, (first, *rest) in milliseconds.items():
        print(
            f"{stage}: median {statistics.median(rest):.0f} ms a step, from {min(rest):.0f} to "
            f"{max(rest):.0f}; {first / 1000:.1f} s for the first, with compilation"
        )


if __name__ == "__main__":
    main()
