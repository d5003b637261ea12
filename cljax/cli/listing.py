"""`cljax list`."""

import argparse
from typing import Any

from cljax.config.benchmarks import BENCHMARKS
from cljax.config.catalog import METHODS
from cljax.reporting.tables import table


def add_commands(commands: Any) -> None:
    commands.add_parser("list", help="show the methods and benchmarks").set_defaults(command=_list)


def _list(arguments: argparse.Namespace) -> None:
    methods = [[f"  {name}", entry.summary] for name, entry in METHODS.items()]
    benchmarks = [[f"  {name}", entry.summary] for name, entry in BENCHMARKS.items()]
    rows = [["Methods", ""], *methods, ["", ""], ["Benchmarks", ""], *benchmarks]
    print(table(rows, text_columns=2))
