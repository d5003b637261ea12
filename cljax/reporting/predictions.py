"""Predictions as CSV."""

import csv
import re
from collections.abc import Iterable
from typing import TextIO

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def as_text(cell: str) -> str:
    """Puts an apostrophe before what a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell) else cell


def write_predictions(
    predictions: Iterable[tuple[str, str, float]], file: TextIO, raw: bool = False
) -> None:
    guard = str if raw else as_text
    writer = csv.writer(file, lineterminator="\n")
    # Spreadsheets in many countries split at semicolons, unless they stand inside quotes.
    quoting_writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerow(["path", "label", "confidence"])
    for path, label, confidence in predictions:
        chosen = quoting_writer if re.search(r"[;\t\r]", path + label) else writer
        chosen.writerow([guard(path), guard(label), f"{confidence:.4f}"])
