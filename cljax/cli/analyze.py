"""`cljax analyze`."""

import argparse
from typing import Any

from cljax.analysis import ANALYSES
from cljax.analysis.runs import Outcome, analyze_each
from cljax.reporting.tables import table


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "analyze",
        help="measure a trained model's calibration, robustness and bias",
        description="Analyses finished runs, and writes JSON and figures to RUN/analyses. "
        "By default it runs the analyses that suit a run and need no download.",
    )
    parser.add_argument("run", metavar="RUN", help="a run's folder, or a folder of runs")
    parser.add_argument(
        "--only", metavar="NAMES", help=f"with commas between them, from: {', '.join(ANALYSES)}"
    )
    parser.add_argument(
        "--images",
        type=int,
        metavar="N",
        help="the most images that an analysis draws (default: its own number)",
    )
    parser.add_argument(
        "--skip-done", action="store_true", help="keep the analyses that a run already has"
    )
    parser.set_defaults(command=_analyze)


def _analyze(arguments: argparse.Namespace) -> None:
    only = None if arguments.only is None else [name.strip() for name in arguments.only.split(",")]
    for outcome in analyze_each(arguments.run, only, arguments.images, arguments.skip_done):
        print(_describe(outcome), end="\n\n", flush=True)


def _describe(outcome: Outcome) -> str:
    rows, notes = [], []
    for name, result in outcome.results.items():
        cells = [[label, f"{value:.2f}"] for label, value in result["summary"].items()]
        for index, row in enumerate(cells or [[f"see {name}.png", ""]]):
            rows.append(["" if index else name, *row])
        notes += [f"{name}: {result['details']['hint']}"] if "hint" in result["details"] else []
    notes += [f"Skipped {name}: {reason}" for name, reason in outcome.skipped.items()]
    parts = [f"Analyses in {outcome.folder}", table(rows, text_columns=2), *notes]
    return "\n".join(filter(None, parts))
