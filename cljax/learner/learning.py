"""One learn call: read the images, add the new ones to the table, and update the model."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from ml_collections import ConfigDict

from cljax.data.cache import check_headers, items_of, tell_measured_range
from cljax.data.examples import Examples
from cljax.data.images import ImageFormat, choose_format, pixel_digest
from cljax.data.readers import Split, check_class_count, natural_order
from cljax.data.readers.names import warn_of_twins
from cljax.data.tasks import DataSpec, Task
from cljax.errors import UserError
from cljax.io.storage import is_remote, write_failure
from cljax.learner import inputs, migration
from cljax.learner.classifier import Encoder, with_summed_rows
from cljax.learner.repeats import unlearned_rows
from cljax.learner.settings import check_precision, has_graph
from cljax.learner.version import Call, Table, Version

_MAX_PIECES = 8


@dataclasses.dataclass(frozen=True)
class Request:
    """What one call asks for. `source` names its data, and the rest is as in `cljax.learn`."""

    split: Split
    source: str
    settings: ConfigDict
    skip_unreadable: bool
    again: bool
    sums_only: bool
    precision: str | None


class _Spool:
    """Keeps decoded images for training in a file with no name, which no kill can leave behind."""

    def __init__(self, file: IO[bytes], batches: Iterable[inputs.Batch], shape: Any) -> None:
        self._file, self._shape, self._items, self._starts = file, shape, [], [0]
        for items, images in batches:
            self._items += [item._replace(content=b"") for item in items]
            for image in images:
                file.write(image.tobytes())
                self._starts.append(self._starts[-1] + len(image) // shape[0])
        file.flush()

    def _views(self) -> np.ndarray:
        """Maps the file anew, so that memory does not grow with what was read before."""
        return np.memmap(self._file, np.uint8, "r", shape=(self._starts[-1], *self._shape))

    def __iter__(self) -> Iterator[inputs.Batch]:
        for first in range(0, len(self._items), inputs.IMAGES_AT_ONCE):
            starts = self._starts[first : first + inputs.IMAGES_AT_ONCE + 1]
            images = np.split(self._views()[: starts[-1]], starts[:-1])[1:]
            yield self._items[first : first + len(images)], list(map(np.concatenate, images))

    def task(self, labels: dict[str, int], rows: np.ndarray | None = None) -> Task:
        """Returns the images in `rows`, or all, each by its first view."""
        starts = np.array(self._starts)
        own = np.array([labels[item.label] for item in self._items], np.int32)
        ids = np.arange(len(self._items), dtype=np.int32)
        examples = Examples(
            lambda rows: np.array(self._views()[starts[rows]]), own, ids, self._shape
        )
        examples = examples if rows is None else examples.select(rows)
        return Task(examples, examples, tuple(np.unique(examples.labels).tolist()))


def learn(
    before: Version | None, table: Table, request: Request, encoder: Encoder | None, folder: Any
) -> tuple[Version, Table]:
    """Returns the next version, with no head yet. A new model has no `before` and `encoder`."""
    split, settings = request.split, request.settings
    if request.sums_only and before and before.kind == "table":
        raise UserError("This model keeps its images' features. --sums-only is for a new one.")
    check_precision(before, request.precision)
    if not request.skip_unreadable:
        check_headers(items_of(split))
    names, labels, count = _classes(before, split)
    image_format, value_range = _choose_format(before, request)
    batches: Any = inputs.decoded_batches(
        items_of(split), image_format, request.skip_unreadable, count
    )
    with contextlib.ExitStack() as stack:
        if before.kind == "trained" if before else not has_graph(settings):
            try:
                file = tempfile.TemporaryFile(dir=None if is_remote(folder) else folder)  # noqa: SIM115
                batches = _Spool(stack.enter_context(file), batches, image_format.shape)
            except OSError as error:
                raise write_failure(folder, error) from error
        version = before or _new_model(request, names, labels, image_format, batches)
        new, older_labels = _new_rows(version, table, encoder or Encoder(version), batches, labels)
        if not len(new):
            raise UserError(
                f"{split.name} holds no readable image. Check that it is the right one."
            )
        rows = np.arange(len(new))
        if not request.again:
            relabels_in = folder if version.kind == "table" else None
            rows = unlearned_rows(table, new, older_labels, names, split.name, relabels_in)
        if not len(rows):
            raise UserError(
                f"The model has already learned all {len(new)} images of {split.name}, and is "
                "unchanged. To count them twice, add --again."
            )
        # A new class of which every image was left out does not come into being.
        known = len(before.spec.class_names) if before else 0
        kept = np.union1d(np.arange(known), new.labels[rows])
        new, names = new.select(rows), [names[label] for label in kept]
        new = new.replace(labels=np.searchsorted(kept, new.labels))
        version = version.with_spec(class_names=tuple(names), has_boundaries=True)
        if version.kind == "trained":
            from cljax.learner.network import trained_further

            labels = {name: int(np.searchsorted(kept, label)) for name, label in labels.items()}
            version = trained_further(version, settings, batches.task(labels, rows))
    if version.kind == "sums":
        version = with_summed_rows(version, np.arange(known), new)
    if version.kind != "table":
        new = Table.bare(new.digests, new.labels, new.calls)
    call = Call(request.source, [names[k] for k in np.unique(new.labels)], len(new), value_range)
    version = version.replace(
        calls=[*version.calls, call], change=f"learn call {len(version.calls) + 1}"
    )
    version = version.with_spec(value_range=version.spec.value_range or value_range)
    return version.without_head(), table.joined(new)


def _classes(before: Version | None, split: Split) -> tuple[list[str], dict[str, int], int]:
    """Returns all classes, the label of each name as it is read, and the number of images."""
    read = [item.label for item in items_of(split)]
    known, spellings = (before.spec.class_names, before.spellings) if before else ((), {})
    unknown = set(read) - spellings.keys()
    added = [name for name in split.class_names() or natural_order(unknown) if name in unknown]
    check_class_count(len(known) + len(added), "With this data the model")
    warn_of_twins(added, known)
    labels = {name: label for label, name in enumerate([*known, *added])}
    return list(labels), labels | {k: labels[name] for k, name in spellings.items()}, len(read)


def _choose_format(
    before: Version | None, request: Request
) -> tuple[ImageFormat, tuple[float, ...]]:
    """Also returns the value range, if it was given or if the call has images that need one."""
    settings, given = request.settings, tuple(request.settings.data.value_range)
    if before:
        wanted = dataclasses.replace(before.spec.image_format, value_range=given)
    else:
        from cljax.experiment.preparing import wanted_format

        # A closed-form head averages the features of several views, and a network takes only one.
        pieces = _MAX_PIECES if settings.method.name in ("analytic", "ranpac") else 1
        wanted = dataclasses.replace(wanted_format(settings), max_pieces=pieces)
    chosen = choose_format(items_of(request.split), wanted)
    if before and before.spec.value_range and not given:
        return before.spec.image_format, before.spec.value_range if chosen.value_range else ()
    tell_measured_range(wanted, chosen)
    return chosen, chosen.value_range


def _new_model(
    request: Request, names: Sequence[str], labels: dict[str, int], form: ImageFormat, spool: _Spool
) -> Version:
    from cljax.experiment.preparing import make_spec, with_card
    from cljax.learner import network

    config = request.settings
    if has_graph(config):
        spec = with_card(config, DataSpec(form.shape, tuple(names)).decoded_as(form))
        version = network.pretrained_version(config, spec, request.precision)
    elif request.precision not in (None, config.model.dtype):
        raise UserError(
            f"This method and network compute in {config.model.dtype}. Drop --precision."
        )
    elif not len((task := spool.task(labels)).train):
        raise UserError(
            f"{request.split.name} holds no readable image. Check that it is the right one."
        )
    else:
        version = network.first_version(config, make_spec(config, task, names, form), task)
    return (
        version.replace(kind="sums") if request.sums_only and version.kind == "table" else version
    )


def _new_rows(
    version: Version,
    table: Table,
    encoder: Encoder,
    batches: Iterable[inputs.Batch],
    labels: dict[str, int],
) -> tuple[Table, list[set[int]]]:
    """Returns a row for each arriving image, and the labels that format 1 learned it under."""
    known = table.rows_by_digest() if version.kind == "table" else {}
    # The rounding of float16 is far below that of int8, and it halves the table.
    dtype = np.float16 if version.precision == "int8" else np.float32
    digests, own_labels, paths, older_labels, features = [], [], [], [], bytearray()
    for items, images in batches:
        own = list(map(pixel_digest, images))
        digests += own
        own_labels += [labels[item.label] for item in items]
        paths += [
            os.path.abspath(x.origin) if os.path.isfile(x.origin) else x.origin for x in items
        ]
        older_labels += [migration.older_labels(version, image) for image in images]
        if version.kind != "trained":
            unseen = [
                image for image, digest in zip(images, own, strict=True) if digest not in known
            ]
            encoded = iter(encoder.features(unseen).astype(dtype) if unseen else ())
            for digest in own:
                row = table.features[known[digest][0]] if digest in known else next(encoded)
                features += row.tobytes()
    matrix = np.frombuffer(features, dtype).reshape(len(digests), -1 if features else 0)
    new = Table.bare(digests, own_labels, len(version.calls))
    return new.replace(paths=np.array(paths, object), features=matrix), older_labels
