"""Parquet files as the Hugging Face hub has them: an image column and a label column."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cljax.data.readers import Item, Source, Split, check_class_count, distinct, label_name
from cljax.errors import UserError

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class")


def find_parquet(folder: Path) -> list[Path]:
    """Returns the files of a folder or, as in a clone from the hub, of its subfolders."""
    for pattern in ("[!.]*.parquet", "[!.]*/[!.]*.parquet", "[!.]*/[!.]*/[!.]*.parquet"):
        if files := sorted(folder.glob(pattern)):
            return files
    return []


def read_parquet(root: Path, files: Sequence[Path]) -> Source:
    """Sorts `files` into splits by the words in their paths below `root`."""

    def named(*words: str) -> list[Path]:
        return [
            path
            for path in files
            if set(words) & set(re.split(r"[^a-z]+", str(path.relative_to(root)).lower()))
        ]

    test, validation = named("test"), named("validation", "valid", "val")
    train = named("train") or [path for path in files if path not in test + validation]
    if not train:
        return Source(_split(test or validation))
    held_out = test if test and _has_labels(test[0]) else validation
    return Source(_split(train), _split(held_out) if held_out else None)


def _open(path: Path) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(path)
    except pa.ArrowInvalid as error:
        raise ValueError(f"{path.name}: {error}") from error


def _labels(path: Path) -> set[object]:
    file = _open(path)
    column = _column(file.schema_arrow, path, _LABEL_COLUMNS)
    return set(file.read([column])[column].to_pylist())


def _has_labels(path: Path) -> bool:
    """The hub marks withheld test labels, such as ImageNet's, as −1."""
    return bool(_labels(path) - {-1, None})


def _column(schema: pa.Schema, path: Path, candidates: Sequence[str]) -> str:
    by_lower_case = {name.lower(): name for name in schema.names}
    for candidate in candidates:
        if candidate in by_lower_case:
            return by_lower_case[candidate]
    raise UserError(
        f"{path} has the columns {', '.join(schema.names)}, but none called "
        f"{' or '.join(candidates)}. Rename one."
    )


def _declared_names(path: Path) -> list[str]:
    schema = _open(path).schema_arrow
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    label = info.get("features", {}).get(_column(schema, path, _LABEL_COLUMNS), {})
    return distinct(label.get("names", ()))


def _items(path: Path) -> Iterator[Item]:
    file = _open(path)
    image = _column(file.schema_arrow, path, _IMAGE_COLUMNS)
    label = _column(file.schema_arrow, path, _LABEL_COLUMNS)
    names = _declared_names(path)
    check_class_count(len(_labels(path)), str(path))
    batches = file.iter_batches(256, columns=[image, label])
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
        content = row[image]
        if isinstance(content, dict):
            content = content.get("bytes") or content.get("path")
        content = path.parent / content if isinstance(content, str) else content
        if not isinstance(content, bytes | Path):
            content = b""  # an empty cell, which the decoder names as unreadable
        yield Item(f"{path}, row {number}", content, label_name(row[label], names))


def _split(files: Sequence[Path]) -> Split:
    shard = re.search(r"-\d{5}-of-(\d{5})", files[0].name)
    if shard and len(files) < int(shard[1]):
        shard_count = int(shard[1])
        raise UserError(
            f"{files[0].parent} has {len(files)} of the {shard_count} files like {files[0].name}. "
            "Fetch the missing ones."
        )
    return read_parquet_files(files)


def read_parquet_files(files: Sequence[Path]) -> Split:
    return Split(
        str(files[0] if len(files) == 1 else files[0].parent),
        files,
        lambda: (item for path in files for item in _items(path)),
        lambda: _declared_names(files[0]),
    )
