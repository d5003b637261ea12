"""Class names: given in a file for labels that are numbers, and checked for twins."""

import dataclasses
import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from cljax.data.readers import Item, Split, distinct
from cljax.data.readers.options import ReadOptions, read_text
from cljax.errors import UserError

_NUMBERED_LINES = (
    r'"?(?P<number>\d+)"?[\s,;:]+"?(?P<name>.+?)"?',
    r'"?(?P<name>.+?)"?\s*[,;\t]\s*"?(?P<number>\d+)"?([,;\t].*)?',
)

logger = logging.getLogger(__name__)


def read_names(options: ReadOptions) -> dict[str, str]:
    """Returns the name of each number. Lines count from 0, unless each has its own number."""
    if not isinstance(options.class_names, str | os.PathLike):
        return {str(number): name for number, name in enumerate(distinct(options.class_names))}
    text = read_text(Path(options.class_names).expanduser(), options.encoding)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    names = dict(enumerate(lines))
    for pattern in _NUMBERED_LINES:
        matches = [re.fullmatch(pattern, line) for line in lines]
        matches = matches if all(matches[:1]) else matches[1:]  # a header
        found = {int(match["number"]): match["name"] for match in matches if match}
        # `1 euro` and `2 euro` are names.
        if len(found) == len(matches) and len(set(found.values())) > 1 and min(found) <= 1:
            names = dict(sorted(found.items()))
            break
    if not names:
        raise UserError(f"{options.class_names} is empty. Put one class name on each line.")
    logger.info("By %s, the label %d is %r.", options.class_names, *min(names.items()))
    return dict(zip(map(str, names), distinct(names.values()), strict=True))


def with_names(split: Split, names: dict[str, str]) -> Split:
    def items() -> Iterator[Item]:
        for item in split.items():
            number = str(int(item.label)) if item.label.isdecimal() else item.label
            if number not in names:
                raise UserError(
                    f"{item.origin} has the label {item.label!r}, but the class names are for the "
                    f"numbers {next(iter(names))} to {next(reversed(names))}.\nIf the labels count "
                    "from 1, begin each line of the names with its number: 1 cat"
                )
            yield item._replace(label=names[number])

    variant = split.variant, names
    return dataclasses.replace(
        split, items=items, class_names=lambda: list(names.values()), variant=variant
    )


def warn_of_twins(new: Sequence[str], known: Sequence[str] = ()) -> None:
    """They stay apart, because `A` and `a` may well be two classes."""

    def folded(name: str) -> str:
        shown = "".join(char for char in name if unicodedata.category(char) != "Cf")
        return re.sub(r"[\s_]+|(?<=.)-", "", unicodedata.normalize("NFKC", shown).casefold())

    first = {folded(name): name for name in reversed([*known, *new])}
    if twins := [f"{first[folded(n)]!r} and {n!r}" for n in new if first[folded(n)] != n]:
        logger.warning(
            "These are separate classes, but differ only in case or spacing: %s.\n"
            "If they are one class, give them one spelling.",
            "; ".join(twins[:5]) + (f"; and {len(twins) - 5} more" if twins[5:] else ""),
        )
