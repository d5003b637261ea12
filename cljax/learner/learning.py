"""One learn call: read the data, make room for its classes, train, and commit."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from cljax.core import State, unchanged
from cljax.data.cache import Decoded, decoded
from cljax.data.dataset import as_examples, load_unlabelled
from cljax.data.examples import Examples
from cljax.data.images import ImageFormat
from cljax.data.readers import Split, check_class_count, clean_label
from cljax.data.readers.names import warn_of_twins
from cljax.data.readers.options import ReadOptions
from cljax.data.sources import open_source
from cljax.data.tasks import Task
from cljax.errors import UserError
from cljax.experiment.dropped import warn_of_unstored_classes
from cljax.experiment.logs import progress_bar, show_chunk
from cljax.experiment.preparing import (
    cached_programs,
    make_programs,
    make_spec,
    options_of,
    wanted_format,
)
from cljax.io.storage import cache_dir
from cljax.learner.inputs import as_split, format_of, is_path
from cljax.learner.ledger import Ledger
from cljax.learner.manifest import Call, Manifest
from cljax.learner.refitting import has_fixed_features, refitted, resized
from cljax.learner.repeats import unlearned_rows
from cljax.learner.settings import read_options, settings_for
from cljax.learner.store import Store, successor
from cljax.memory.held_out import content_priorities
from cljax.steps.closed_form import ClosedForm
from cljax.training.encoding import pixel_digests, steady_batch_size
from cljax.training.loop import Loop, Position
from cljax.training.programs import Programs

_IMAGES_AT_ONCE = 32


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
    data: Any,
    config: ConfigDict | str | None,
    overrides: Mapping[str, Any],
    skip_unreadable: bool,
    again: bool,
    value_range: Sequence[float] = (),
    labels: Any = None,
    sums_only: bool = False,
    **options: Any,
) -> tuple[Manifest, Programs, State]:
    """See `cljax.learn`. Nothing in the folder changes until the very end."""
    before = store.read_manifest()
    if sums_only and before and before.keeps_features:
        raise UserError("This model keeps its images' features. --sums-only is for a new one.")
    if len(value_range):
        overrides = {**overrides, "data.value_range": tuple(map(float, value_range))}
    settings = settings_for(before, config, overrides)
    options["skip_unreadable"] = skip_unreadable = skip_unreadable or settings.data.skip_unreadable
    reading = read_options(settings, not before or config is not None, overrides, options)
    number = len(before.calls) + 1 if before else 1
    split = open_split(data, labels, reading, f"call {number}")
    value_range = settings.data.value_range
    wanted = format_of(before.spec, value_range) if before else wanted_format(settings)
    with decoded_briefly(split, wanted, skip_unreadable) as images, store.locked() as now:
        if now != before:
            raise UserError(f"Another command changed {store.folder} just now. Run this one again.")
        ledger, known = store.read_ledger(before), before.spec.class_names if before else ()
        images = _spelled_as(known, images)
        names = (*known, *(name for name in images.class_names if name not in known))
        check_class_count(len(names), "With this data the model")
        warn_of_twins(names[len(known) :], known)
        examples = as_examples(images, names, settings.run.resident_mb)
        new, older_labels = _listed(examples, images.origins, number - 1, ledger)
        if not again:
            folder = store.folder if before and before.keeps_features else None
            rows = unlearned_rows(ledger, new, older_labels, names, split.name, folder)
            if not len(rows):
                raise UserError(
                    f"The model has already learned all {len(new)} images of {split.name}, and is "
                    "unchanged. To count them twice, add --again."
                )
            examples, new = examples.select(rows), new.select(rows)
        examples, new, names = _without_empty_classes(examples, new, names, len(known))
        task = Task(examples, examples, tuple(np.unique(examples.labels).tolist()))
        if before is None:
            spec = make_spec(settings, task, names, images.image_format)
            programs = cached_programs(settings, spec)
            keeps_features = has_fixed_features(programs) and not sums_only
            manifest = Manifest(settings, spec, [], "", "learn call 1", keeps_features)
            state = programs.init()
        else:
            kept = before.spec.value_range or images.image_format.value_range
            spec = dataclasses.replace(
                before.spec, class_names=names, has_boundaries=True, value_range=kept
            )
            manifest = successor(before, f"learn call {number}").replace(spec=spec)
            old = store.read_state(before, make_programs(before.config, before.spec).abstract_state)
            programs = cached_programs(settings, spec)
            state = resized(old, programs)
        if manifest.keeps_features:
            state = state if before else _fit_features(programs, settings, task, state)
            ledger = ledger.joined(_with_features(new, examples, programs, settings, state))
            state = refitted(programs, state, ledger)
        else:
            further = settings.data.unlabelled_source, spec.image_format, settings.run.resident_mb
            task = dataclasses.replace(task, unlabelled=load_unlabelled(*further)[0])
            state = _train(programs, settings, task, state, number - 1)
            ledger = ledger.joined(new.replace(origins=np.full(len(new), "", object)))
        warn_of_unstored_classes(state, names)
        source = os.fspath(data) if is_path(data) and labels is None else "images in memory"
        call = Call(source, [names[label] for label in task.classes], len(examples))
        manifest = manifest.replace(calls=[*manifest.calls, call])
        return store.commit(manifest, state, ledger, programs.frozen), programs, state


def open_split(
    data: Any, labels: Any, options: ReadOptions, name: str, test: bool = False
) -> Split:
    """Returns the training or the test part. `name` is what messages call images from memory."""
    if labels is None and isinstance(data, tuple) and len(data) == 2:
        data, labels = data
    if labels is not None:
        return as_split(data, labels, name)
    if not is_path(data):
        raise UserError("Images from memory need their labels. Add labels=[…], one for each.")
    # Here a folder that exists wins over a data set of the same name.
    is_name = isinstance(data, str) and not Path(data).exists()
    source = open_source(data if is_name else Path(data), (), options)
    return source.test or source.train if test else source.train


def _parts(examples: Examples) -> Iterator[Examples]:
    for start in range(0, len(examples), _IMAGES_AT_ONCE):
        yield examples.select(np.arange(start, min(start + _IMAGES_AT_ONCE, len(examples))))


def _listed(
    examples: Examples, origins: Sequence[str], call: int, ledger: Ledger
) -> tuple[Ledger, list[set[int]]]:
    """Returns the images as a ledger with no features yet, and their `older_labels_of`."""
    digests, older_labels = [], []
    for images in map(Examples.images, _parts(examples)):
        digests += pixel_digests(images)
        older_labels += ledger.older_labels_of(images) if len(ledger.older) else []
    places = [os.path.abspath(each) if os.path.isfile(each) else each for each in origins]
    new = Ledger.bare(digests, examples.labels, call)
    return new.replace(origins=np.array(places, object)), older_labels


def _without_empty_classes(
    examples: Examples, new: Ledger, names: Sequence[str], known: int
) -> tuple[Examples, Ledger, tuple[str, ...]]:
    """A new class of which every image was left out does not come into being."""
    is_kept = (np.arange(len(names)) < known) | np.isin(np.arange(len(names)), new.labels)
    new = new.relabelled(np.cumsum(is_kept) - 1)
    kept = tuple(name for name, keep in zip(names, is_kept, strict=True) if keep)
    return dataclasses.replace(examples, labels=new.labels), new, kept


def _spelled_as(known: Sequence[str], images: Decoded) -> Decoded:
    spellings = stored_spellings(known)
    labels, names = (
        [spellings.get(n, n) for n in ns] for ns in (images.labels, images.class_names)
    )
    return dataclasses.replace(images, labels=labels, class_names=names)


def stored_spellings(known: Sequence[str]) -> dict[str, str]:
    """A model of version 0.1.0 keeps the raw bytes of a folder name that is not Unicode."""
    return {clean_label(name): name for name in known} | {name: name for name in known}


def _fit_features(programs: Programs, settings: ConfigDict, task: Task, state: State) -> State:
    method = programs.method
    assert isinstance(method, ClosedForm)
    if not method.first_stages:
        return state
    fitting = method.replace(stages=lambda task: method.first_stages, end_task=unchanged)
    return _train(Programs(fitting, programs.mesh, settings.seed), settings, task, state, 0)


def _with_features(
    new: Ledger, examples: Examples, programs: Programs, settings: ConfigDict, state: State
) -> Ledger:
    method, features, priorities = programs.method, [], []
    assert isinstance(method, ClosedForm)
    batch_size = steady_batch_size(method.setup, settings.run.eval_batch_size)
    with progress_bar(len(examples), unit=" images") as bar:
        for part in map(Examples.in_memory, _parts(examples)):
            features.append(programs.over("embed", method.features, state, part, batch_size))
            padded = part.read(np.arange(_IMAGES_AT_ONCE) % len(part))
            priorities.append(np.asarray(jax.jit(content_priorities)(padded))[: len(part)])
            bar.update(len(part))
    return new.replace(features=np.concatenate(features), priorities=np.concatenate(priorities))


def _train(programs: Programs, settings: ConfigDict, task: Task, state: State, index: int) -> State:
    loop = Loop(programs, options_of(settings), [task], state)
    with progress_bar(sum(schedule.steps for schedule in loop.schedules(task, index))) as bar:
        for chunk in loop.learn(task, Position(task=index)):
            show_chunk(bar, chunk)
    return loop.state
