"""`cljax report`."""

import argparse
from typing import Any

from cljax.api import report


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="write an HTML page, tables and figures for a run or a sweep",
        description="Writes report.html, and its tables and figures into report_files/.",
    )
    parser.add_argument("folder", metavar="DIR", help="a run's folder, or any folder above runs")
    parser.add_argument("--out", metavar="FOLDER", help="where to write (default: DIR)")
    parser.set_defaults(command=_report)


def _report(arguments: argparse.Namespace) -> None:
    print(report(arguments.folder, arguments.out))
