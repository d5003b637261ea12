"""A CSV file of image paths and labels."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import charset_normalizer

from cljax.data.readers import Source, clean_label, files_split
from cljax.errors import UserError

_PATH_HEADERS = ("path", "filepath", "imagepath", "filename", "file", "image", "img")
_LABEL_HEADERS = ("label", "labels", "class", "classname", "category")
_DELIMITERS = (",", ";", "\t", "|")
_HEADER_WITHIN_LINES = 20


def read_text(path: Path) -> str:
    """Decodes a text file in any of the encodings in which spreadsheets and editors save."""
    match = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if match is None:
        raise UserError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return str(match)


def read_table(path: Path) -> Source:
    """Paths in the table are relative to its folder. Labels stay text, even `10` and `NA`."""
    lines = io.StringIO(read_text(path), newline=None).readlines()
    header_line, delimiter, header = _find_header(path, lines)
    path_column = _column(path, header, _PATH_HEADERS)
    label_column = _column(path, header, _LABEL_HEADERS)
    rows = csv.reader(lines[header_line + 1 :], delimiter=delimiter, skipinitialspace=True)
    labels: dict[Path, str] = {}
    for row in rows:
        cells = [cell.strip() for cell in row]
        if not any(cells) or _headers(cells) == header:
            continue
        where = f"{path}, line {header_line + 1 + rows.line_num}"
        if any(cells[len(header) :]):
            raise UserError(
                f"{where} has more cells than the header. "
                f"Put double quotes around a value that contains {delimiter!r}."
            )
        cells += [""] * len(header)
        if not cells[path_column] or not cells[label_column] or "\n" in cells[label_column]:
            raise UserError(f"{where} needs one path and one label. Complete or delete it.")
        image, label = (
            _image_path(path.parent, cells[path_column]),
            clean_label(cells[label_column]),
        )
        if labels.setdefault(image, label) != label:
            raise UserError(
                f"{where} labels {cells[path_column]} as {label!r}, but an earlier line as "
                f"{labels[image]!r}. Keep one of them."
            )
    return Source(files_split(str(path), list(labels.items()), path))


def _headers(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell).lower() for cell in cells]


def _find_header(path: Path, lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """Returns the line, delimiter and cells of the first row that names both columns."""
    for number, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for delimiter in _DELIMITERS:
            header = _headers(next(csv.reader([line], delimiter=delimiter), []))
            if set(header) & set(_PATH_HEADERS) and set(header) & set(_LABEL_HEADERS):
                return number, delimiter, header
    raise UserError(f"{path} has no header that names its columns. Add a first line: path,label")


def _column(path: Path, header: Sequence[str], candidates: Sequence[str]) -> int:
    name = next(name for name in candidates if name in header)
    if header.count(name) > 1:
        raise UserError(f"{path} has two columns called {name}. Rename or delete one.")
    return header.index(name)


def _image_path(folder: Path, typed: str) -> Path:
    """Takes Windows separators, and either way of encoding an accent."""
    forward = typed.replace("\\", "/")
    spellings = [typed, *(unicodedata.normalize(form, forward) for form in ("NFC", "NFD"))]
    paths = [folder / spelling for spelling in spellings]
    return next((path for path in paths if path.exists()), paths[0])
