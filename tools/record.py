"""Writes the finished runs of a folder into a result file.

python -m tools.record NAME FOLDER --command "cljax sweep …" --hardware "two cores of …"
"""

import argparse
import dataclasses
import json
import re
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path

from cljax.io.storage import absolute, read_json
from cljax.reporting.groups import Group, make_sections
from cljax.reporting.measured import FOLDER, Measurement, Value
from cljax.reporting.runs import find_runs
from cljax.reporting.settings import ROW_FIELDS, Settings, changes, describe, preset
from cljax.reporting.summaries import METRICS

_SCORES = METRICS | {"final_accuracy": "Accuracy"}
# A column's analysis, and its entry in that one's summary.
_ANALYSED = {
    "ECE": ("calibration", "ECE"),
    "Last task": ("task_bias", "Probability of the last task"),
}


def measurement_of(folder: Path, command: str, commit: str, hardware: str) -> Measurement:
    sections, _ = make_sections(find_runs(absolute(folder))[0])
    groups = [group for section in sections for group in section.groups]
    changed = [_changed(group.settings) for group in groups]
    shared = {k: v for k, v in changed[0].items() if all(each.get(k) == v for each in changed)}
    rows = {}
    for group, fields in zip(groups, changed, strict=True):
        config = f"{group.settings['method.name']}:{group.settings['benchmark']}"
        own = describe({path: value for path, value in fields.items() if path not in shared})
        rows[", ".join(filter(None, (config, own)))] = _values(group)
    return Measurement(command, commit, hardware, rows, describe(shared))


def _changed(settings: Settings) -> Settings:
    usual = preset({path: settings[path] for path in ("benchmark", "method.name")})
    named = {path: settings[path] for path in ROW_FIELDS if path in settings}
    return {k: v for k, v in named.items() if usual.get(k, v) != v} | changes(settings)


def _values(group: Group) -> dict[str, Value]:
    results = [run.results for run in group.runs]
    values: dict[str, Value] = {
        column: [round(each[key], 4) for each in results]
        for key, column in _SCORES.items()
        if results[0].get(key) is not None and "pooled" not in key
    }
    for column, (analysis, key) in _ANALYSED.items():
        files = [run.path / "analyses" / f"{analysis}.json" for run in group.runs]
        if all(file.exists() for file in files):  # or the column would have other seeds
            values[column] = [round(read_json(file)["summary"][key], 4) for file in files]
    values["Bytes"] = group.count("memory_bytes") or 0
    values["Time"] = round(statistics.fmean(each["seconds"]["total"] for each in results))
    return values | ({"TFLOP": round(group.flops / 1e12, 3)} if group.flops else {})


def write(name: str, measurement: Measurement) -> None:
    text = json.dumps(dataclasses.asdict(measurement), ensure_ascii=False, indent=1)
    # One line for each row.
    text = re.sub(r"\n {3,}|\n  (?=})", " ", text).replace("[ ", "[").replace(" ]", "]")
    (FOLDER / f"{name}.json").write_text(f"{text}\n", encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--command", required=True)
    parser.add_argument("--hardware", required=True)
    parser.add_argument("--commit", default="HEAD", help="the code that trained the runs")
    given = parser.parse_args(argv)
    commit = subprocess.check_output(["git", "rev-parse", "--short", given.commit], text=True)
    write(given.name, measurement_of(given.folder, given.command, commit.strip(), given.hardware))


if __name__ == "__main__":
    main()
