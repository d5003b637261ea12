"""`cljax list`."""

import argparse
from typing import Any

from cljax.analysis.catalog import ANALYSES
from cljax.config.benchmarks import BENCHMARKS
from cljax.config.catalog import METHODS
from cljax.reporting.tables import table
from cljax.sweeps.definition import load_sweep, shipped_names


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("list", help="show the methods, benchmarks, analyses and sweeps")
    parser.set_defaults(command=_list)


def _list(arguments: argparse.Namespace) -> None:
    catalogs: dict[str, dict[str, Any]] = {
        "Methods": METHODS,
        "Benchmarks": BENCHMARKS,
        "Analyses": ANALYSES,
        "Sweeps": {name: load_sweep(name) for name in shipped_names()},
    }
    rows = []
    for heading, entries in catalogs.items():
        rows += [["", ""], [heading, ""], *([f"  {k}", v.summary] for k, v in entries.items())]
    print(table(rows[1:], text_columns=2))
