"""`cljax train`."""

import argparse
from typing import Any

from cljax.api import train
from cljax.config import load_config, resolve
from cljax.reporting.tables import results_table
from cljax.training.run_folder import default_workdir


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train a method on a benchmark, or resume its run",
        description="Trains a method on a benchmark. The same command resumes an unfinished run.",
        epilog="Set any field with --config.FIELD=VALUE, such as --config.method.buffer_size=500.",
    )
    parser.add_argument(
        "--config",
        required=True,
        metavar="METHOD[:BENCHMARK]",
        help="a method from `cljax list` or a config file, such as tarc:cifar10 or configs/er.py",
    )
    parser.add_argument("--workdir", help="the run's folder (default: one under runs/)")
    parser.set_defaults(command=_train)


def _train(arguments: argparse.Namespace) -> None:
    config = resolve(load_config(arguments.config, arguments.overrides))
    workdir = arguments.workdir or default_workdir(config)
    results = train(config, workdir)
    print(f"{results_table(results)}\n\nRun folder: {workdir}")
