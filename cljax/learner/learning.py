"""One learn call: read the data, make room for its classes, train, and commit."""

import contextlib
import dataclasses
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from cljax.config import load_config, resolve
from cljax.config.checks import identity
from cljax.config.loading import has_benchmark, with_overrides
from cljax.core import State
from cljax.data.cache import Decoded, decoded
from cljax.data.dataset import as_examples
from cljax.data.images import ImageFormat
from cljax.data.readers import Split, check_class_count, clean_label
from cljax.data.readers.names import warn_of_twins
from cljax.data.readers.options import ReadOptions
from cljax.data.sources import open_source
from cljax.data.tasks import DataSpec, Task
from cljax.errors import UserError
from cljax.experiment.dropped import warn_of_unstored_classes
from cljax.experiment.logs import progress_bar, show_chunk
from cljax.experiment.preparing import make_programs, make_spec, options_of, wanted_format
from cljax.io.storage import cache_dir, exclusive
from cljax.learner.store import Call, Manifest, Store
from cljax.training.devices import to_devices, to_host
from cljax.training.loop import Loop, Position
from cljax.training.programs import Programs

_DEFAULT_METHOD = "analytic"

logger = logging.getLogger(__name__)


def format_of(spec: DataSpec, value_range: Sequence[float] = ()) -> ImageFormat:
    return dataclasses.replace(spec.image_format, value_range=(*value_range,) or spec.value_range)


@contextlib.contextmanager
def decoded_briefly(split: Split, wanted: ImageFormat, skip_unreadable: bool) -> Iterator[Decoded]:
    """Decodes to disk, and leaves no copy of images that the user may have to delete."""
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="learn-", dir=cache_dir())
    except OSError as error:
        raise UserError(
            f"Cannot write to {cache_dir()}: {error.strerror}. Set CLJAX_CACHE_DIR."
        ) from error
    with scratch as folder:
        yield decoded(split, wanted, skip_unreadable, Path(folder))


def learn(
    store: Store,
    data: os.PathLike[str] | str,
    config: ConfigDict | str | None,
    overrides: Mapping[str, Any],
    skip_unreadable: bool,
    again: bool,
    value_range: Sequence[float] = (),
    **options: Any,
) -> tuple[Manifest, Programs, State]:
    """See `cljax.learn`. Nothing in the folder changes until the very end."""
    before = store.read_manifest()
    if len(value_range):
        overrides = {**overrides, "data.value_range": tuple(map(float, value_range))}
    settings = _settings(before, config, overrides)
    options["skip_unreadable"] = skip_unreadable = skip_unreadable or settings.data.skip_unreadable
    split = open_source(
        as_source(data),
        (),
        _read_options(settings, not before or config is not None, overrides, options),
    ).train
    value_range = settings.data.value_range
    wanted = format_of(before.spec, value_range) if before else wanted_format(settings)
    with contextlib.ExitStack() as stack:
        images = stack.enter_context(decoded_briefly(split, wanted, skip_unreadable))
        stack.enter_context(exclusive(store.folder))
        if store.read_manifest() != before:
            raise UserError(f"Another learn changed {store.folder} just now. Run this one again.")
        digests = store.read_digests(before)
        known = before.spec.class_names if before else ()
        images = _spelled_as(known, images)
        names = (*known, *(name for name in images.class_names if name not in known))
        check_class_count(len(names), "With this data the model")
        warn_of_twins(names[len(known) :], known)
        examples = as_examples(images, names, settings.run.resident_mb)
        if not again:
            examples = examples.select(_unlearned_rows(images, digests, split.name))
        task = Task(examples, examples, tuple(np.unique(examples.labels).tolist()))
        if before is None:
            spec = make_spec(settings, task, names, images.image_format)
            programs = make_programs(settings, spec)
            state, calls = programs.init(), []
        else:
            kept = before.spec.value_range or images.image_format.value_range
            spec = dataclasses.replace(
                before.spec, class_names=names, has_boundaries=True, value_range=kept
            )
            old = store.read_state(before, make_programs(before.config, before.spec).abstract_state)
            programs = make_programs(settings, spec)
            state, calls = _resized(old, programs), before.calls
        state = _train(Loop(programs, options_of(settings), [task], state), task, len(calls))
        warn_of_unstored_classes(state, names)
        call = Call(os.fspath(data), [names[label] for label in task.classes], len(examples))
        manifest = Manifest(before.config if before else settings, spec, [*calls, call], "")
        return store.commit(manifest, state, np.union1d(digests, images.digests)), programs, state


def as_source(data: os.PathLike[str] | str) -> Path | str:
    """Here a folder that exists wins over a data set of the same name."""
    return data if isinstance(data, str) and not Path(data).exists() else Path(data)


def _settings(
    before: Manifest | None, config: ConfigDict | str | None, overrides: Mapping[str, Any]
) -> ConfigDict:
    if config is None:
        config = before.config if before else _DEFAULT_METHOD
    if isinstance(config, str):
        settings = resolve(
            load_config(config if has_benchmark(config) else f"{config}:images", overrides)
        )
    else:
        settings = resolve(with_overrides(config, overrides))
    stored, wanted = identity(before.config if before else settings), identity(settings)
    for path in sorted(stored | wanted, key=lambda path: path != "method.name"):
        is_fixed = path.startswith(("method.", "model.", "data.image_size", "data.channels"))
        if is_fixed and stored.get(path) != wanted.get(path):
            raise UserError(
                f"The model was made with {path}={stored.get(path)!r}, which cannot become "
                f"{wanted.get(path)!r}.\nLeave out --config to go on with it, or use a new folder."
            )
    return settings


def _unlearned_rows(images: Decoded, learned: np.ndarray, source: str) -> np.ndarray:
    rows = np.flatnonzero(~np.isin(images.digests, learned))
    if not len(rows):
        raise UserError(
            f"The model has already learned all {len(images.digests)} images of {source}, and is "
            "unchanged. To count them twice, add --again."
        )
    if repeats := len(images.digests) - len(rows):
        logger.warning("%d images were already learned, and are left out.", repeats)
    return rows


def _read_options(
    settings: ConfigDict, is_fresh: bool, overrides: Mapping[str, Any], given: Mapping[str, Any]
) -> ReadOptions:
    """How the first call's data was laid out says nothing about a later call's."""
    fields = {k: v for k, v in settings.data.items() if is_fresh or f"data.{k}" in overrides}
    return dataclasses.replace(ReadOptions.from_fields(fields), **given)


def _spelled_as(known: Sequence[str], images: Decoded) -> Decoded:
    spellings = stored_spellings(known)
    labels, names = (
        [spellings.get(n, n) for n in ns] for ns in (images.labels, images.class_names)
    )
    return dataclasses.replace(images, labels=labels, class_names=names)


def stored_spellings(known: Sequence[str]) -> dict[str, str]:
    """A model of version 0.1.0 keeps the raw bytes of a folder name that is not Unicode."""
    return {clean_label(name): name for name in known} | {name: name for name in known}


def _resized(state: State, programs: Programs) -> State:
    """Pads each array that has an axis over classes with zeros, and cuts a class's share of a room.

    A new output then starts at zero on old images, where random weights would compete with old
    classes in ways that methods without replay cannot correct.
    """

    def pad(old: jax.Array, new: jax.ShapeDtypeStruct) -> jax.Array:
        if old.shape == new.shape:
            return old
        kept = to_host(old)[tuple(map(slice, new.shape))]
        widths = [(0, after - before) for before, after in zip(kept.shape, new.shape, strict=True)]
        return to_devices(np.pad(kept, widths), programs.mesh)

    return jax.tree.map(pad, state, programs.abstract_state(int(to_host(state.task))))


def _train(loop: Loop, task: Task, index: int) -> State:
    with progress_bar(sum(schedule.steps for schedule in loop.schedules(task, index))) as bar:
        for chunk in loop.learn(task, Position(task=index)):
            show_chunk(bar, chunk)
    return loop.state
