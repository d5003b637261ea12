"""One reader per file format. A reader lists labelled images; `cljax.data.cache` decodes them."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cljax.errors import UserError

MAX_CLASSES = 5000


class Item(NamedTuple):
    """One image: where it is from, for messages; a file, its bytes or its pixels; its class."""

    origin: str
    content: Path | bytes | np.ndarray
    label: str


@dataclasses.dataclass(frozen=True)
class Split:
    """The training or the test part of a source.

    Attributes:
      name: what messages call it.
      files: the files that it is read from. A change to one of them outdates the cache.
      items: lists the images, and may be called more than once.
      class_names: gives the classes in the source's own order, where it has one.
    """

    name: str
    files: Sequence[Path]
    items: Callable[[], Iterable[Item]]
    class_names: Callable[[], Sequence[str]] = tuple


class Source(NamedTuple):
    train: Split
    test: Split | None = None


def clean_label(label: object) -> str:
    """Gives a class name one spelling: macOS decomposes accents, and tables turn 3 into 3.0."""
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    text = label.decode() if isinstance(label, bytes) else str(label)
    return unicodedata.normalize("NFC", text).strip()


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorts class names so that 2 comes before 10."""

    def key(name: str) -> tuple[list[int | str], str]:
        parts = re.split(r"([0-9]+)", name)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    return sorted(set(names), key=key)


def check_class_count(count: int, source: str) -> None:
    if count > MAX_CLASSES:
        raise UserError(
            f"{source} has {count} classes, and the limit is {MAX_CLASSES}. "
            "Check that the labels name classes and not single images."
        )


def array_items(
    origin: str, images: np.ndarray, labels: np.ndarray, names: Sequence[str] = ()
) -> Iterator[Item]:
    """Lists uint8 `images`. With `names`, the labels are indices into it."""
    if len(images) != len(labels):
        raise ValueError(f"it has {len(images)} images but {len(labels)} labels")
    for row, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        yield Item(f"{origin}, image {row + 1}", image, label_name(label, names))


def label_name(label: object, names: Sequence[str]) -> str:
    if label is None or label != label:  # NaN differs from itself
        raise ValueError("an image has no label")
    if not names:
        return clean_label(label)
    if not isinstance(label, int) or not 0 <= label < len(names):
        raise ValueError(f"the label {label!r} is not among its {len(names)} classes")
    return names[label]


def distinct(names: Iterable[object]) -> list[str]:
    """Cleans declared class names, and tells twins apart: ImageNet has two called `crane`."""
    cleaned = [clean_label(name) for name in names]
    check_class_count(len(cleaned), "The data set")
    return [
        f"{name} ({index})" if cleaned.count(name) > 1 else name
        for index, name in enumerate(cleaned)
    ]


def files_split(name: str, labelled: Sequence[tuple[Path, str]], *tables: Path) -> Split:
    """Returns the split of image files with their labels, which `tables` may have listed."""
    items = [Item(str(path), path, label) for path, label in labelled]
    check_class_count(len({item.label for item in items}), name)
    return Split(name, [*tables, *(path for path, _ in labelled)], lambda: items)
