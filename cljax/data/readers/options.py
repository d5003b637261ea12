"""What a user can say about a source where its files leave room for doubt."""

import dataclasses
import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import charset_normalizer

from cljax.errors import UserError, unknown

CLASS_LEVELS = ("auto", "top", "leaf", "path")

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """Each is also a flag and a `data.*` field.

    Attributes:
      classes: which folder names an image's class: the `top` one, the `leaf` that holds the
        image, or the whole `path`. `auto` takes a table of labels if there is one, else `top`.
      path_column: a table's column of images, by name or by number from 1.
      label_column: the same for its labels.
      class_names: names for labels that are numbers: a list, or a text file with one a line.
      encoding: of text files, and of folder names that are not Unicode.
      skip_unreadable: whether to pass over unreadable images and folders with a warning.
    """

    classes: str = "auto"
    path_column: str | int = ""
    label_column: str | int = ""
    class_names: os.PathLike[str] | str | Sequence[str] = ""
    encoding: str = ""
    skip_unreadable: bool = False

    def __post_init__(self) -> None:
        if self.classes not in CLASS_LEVELS:
            raise unknown("value of classes", self.classes, CLASS_LEVELS)
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError as error:
            raise unknown("encoding", self.encoding, ("mac_roman", "cp1250", "gbk")) from error

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        """Takes its own from `fields`, and leaves the others."""
        return cls(**{f.name: fields[f.name] for f in dataclasses.fields(cls) if f.name in fields})


DEFAULTS = ReadOptions()


def flag(option: str) -> str:
    """How a message names an option, which `learn` and `train` spell differently."""
    return f"--{option.replace('_', '-')} (data.{option})"


def read_text(path: Path, encoding: str = "") -> str:
    """Decodes a text file in the encodings in which spreadsheets and editors save."""
    allowed = [encoding] if encoding else ["utf_8", "utf_16", "cp1252"]
    # The library's own ranking turns `€5` in UTF-8 into `â‚¬5`, and refuses text rich in symbols.
    matches = charset_normalizer.from_path(path, threshold=math.inf, cp_isolation=allowed)
    match = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
    if match is None:
        raise UserError(
            f"{path} is not text in {encoding or 'a known encoding'}. "
            f"Save it as UTF-8, or name its encoding with {flag('encoding')}."
        )
    if match.encoding == "cp1252" and not encoding:
        note_assumed_encoding(path, str(match))
    return str(match)


def note_assumed_encoding(source: Path, text: str) -> None:
    if odd := next((word for word in text.replace(",", " ").split() if not word.isascii()), None):
        logger.warning(
            f"%s is not Unicode, and is read as Windows-1252, which gives %r.\n"
            f"If that is wrong, name its encoding, such as mac_roman, with {flag('encoding')}.",
            *(bytes(source).decode(errors="backslashreplace"), odd[-60:]),
        )
