"""A pytest plugin that notes each outcome in a file, and leaves out the tests noted there."""

import json
import os
from pathlib import Path
from typing import Any

VARIABLE = "CLJAX_TEST_LEDGER"


def outcomes(path: Path) -> dict[str, dict[str, str]]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {entry["test"]: entry for entry in map(json.loads, lines)}


def pytest_collection_modifyitems(items: list[Any]) -> None:
    done = outcomes(Path(os.environ[VARIABLE]))
    items[:] = [item for item in items if item.nodeid not in done]


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _note(report)


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        _note(report)


def _note(report: Any) -> None:
    if "PYTEST_XDIST_WORKER" in os.environ:  # the controller hears of it too
        return
    entry = {"test": report.nodeid, "outcome": report.outcome, "text": report.longreprtext}
    with open(os.environ[VARIABLE], "a") as file:
        print(json.dumps(entry), file=file)
