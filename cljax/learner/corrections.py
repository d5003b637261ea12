"""Forgetting, relabelling and renaming. Each returns the version that the model then has."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cljax.core import State
from cljax.data.readers import check_class_count, clean_label
from cljax.data.readers.names import warn_of_twins
from cljax.errors import UserError, unknown
from cljax.experiment.preparing import cached_programs
from cljax.learner import inputs, refitting
from cljax.learner.learning import stored_spellings
from cljax.learner.ledger import Ledger
from cljax.learner.manifest import Call, Manifest
from cljax.learner.store import PAGE, PICTURE, Store, successor
from cljax.steps.closed_form import ClosedForm
from cljax.training.encoding import pixel_digests
from cljax.training.programs import Programs

logger = logging.getLogger(__name__)


class Version(NamedTuple):
    """A model in memory. Whoever changes one holds its store's lock."""

    store: Store
    manifest: Manifest
    programs: Programs
    state: State


def load_version(store: Store, manifest: Manifest) -> Version:
    programs = cached_programs(manifest.config, manifest.spec)
    return Version(store, manifest, programs, store.read_state(manifest, programs.abstract_state))


def ledger_for(command: str, version: Version) -> Ledger:
    """Returns the ledger with its features, or says why the model has none."""
    if version.manifest.keeps_features:
        return version.store.read_ledger(version.manifest)
    cause = f"was trained by {version.manifest.config.method.name}, which keeps none"
    if refitting.has_fixed_features(version.programs):
        cause = "keeps only their sums, as one does from --sums-only, cljax train or version 0.1.0"
    raise UserError(
        f"{command} needs each image's features, and the model in {version.store.folder} {cause}."
        "\nIt can rename and undo. For the rest, teach a new model with cljax learn's defaults."
    )


def forget(
    version: Version,
    classes: Sequence[str],
    call: int | None,
    images: inputs.Images,
    purge: bool,
) -> Version:
    manifest = version.manifest
    if not classes and call is None and images is None:
        if not purge:
            raise UserError("Say what to forget: --class NAME, --call N or --images PATH.")
        _clear_traces(version, version.store.read_ledger(manifest))
        return version._replace(manifest=version.store.switch_to(_purged(manifest)))
    ledger = ledger_for("forget", version)
    if call is not None and not 0 < call <= len(manifest.calls):
        raise UserError(f"There is no call {call}. They count from 1 to {len(manifest.calls)}.")
    is_gone = np.isin(ledger.labels, [_label_of(name, manifest) for name in classes])
    is_gone |= ledger.calls + 1 == call
    if images is not None:
        is_gone[_rows_of(images, manifest, ledger)] = True
    if not is_gone.any():
        raise UserError(f"Call {call} has no images left, so the model is unchanged.")
    if is_gone.all():
        raise UserError(f"That is all that the model knows. Delete {version.store.folder} instead.")
    if "patches" in version.state.memory and (ledger.calls[is_gone] == 0).any():
        logger.warning("The patch filters stay, and are made from the first call's images.")
    ledger = ledger.select(~is_gone)
    manifest, ledger = recounted(successor(manifest, f"forget {is_gone.sum()} images"), ledger)
    if purge:
        _clear_traces(version, ledger)
    return solved_anew(version, _purged(manifest) if purge else manifest, ledger)


def relabel(version: Version, new_label: str, images: inputs.Images) -> Version:
    ledger, name = ledger_for("relabel", version), _new_name(new_label, version.manifest)
    names = list(dict.fromkeys([*version.manifest.spec.class_names, name]))
    check_class_count(len(names), "With this label the model")
    labels = ledger.labels.copy()
    labels[_rows_of(images, version.manifest, ledger)] = names.index(name)
    if not (count := (labels != ledger.labels).sum()):
        raise UserError(f"Those images are all {name!r} already, so the model is unchanged.")
    manifest = successor(version.manifest, f"relabel {count} images as {name!r}").with_names(names)
    return solved_anew(version, *recounted(manifest, ledger.replace(labels=labels)))


def rename(version: Version, old_name: str, new_name: str) -> Version:
    store, before, programs, state = version
    names, old = list(before.spec.class_names), _label_of(old_name, before)
    old_name, name = names[old], _new_name(new_name, before)
    if name == old_name:
        raise UserError(f"The class is called {name!r} already, so the model is unchanged.")
    manifest, ledger = (
        successor(before, f"rename {old_name!r} to {name!r}"),
        store.read_ledger(before),
    )
    calls = [
        dataclasses.replace(
            call, classes=list(dict.fromkeys(name if n == old_name else n for n in call.classes))
        )
        for call in before.calls
    ]
    if name not in names:
        manifest = manifest.with_names([*names[:old], name, *names[old + 1 :]]).replace(calls=calls)
        return version._replace(manifest=store.commit(manifest, state, ledger, programs.frozen))
    if not isinstance(programs.method, ClosedForm):
        raise UserError(
            f"The class {name!r} exists, and {before.config.method.name} cannot merge two classes "
            "exactly.\nChoose another name, or teach a new model with cljax learn's defaults."
        )
    new, labels = names.index(name), np.arange(len(names))
    labels[old] = new
    ledger = ledger.relabelled(labels - (labels > old))
    manifest = manifest.with_names(names[:old] + names[old + 1 :]).replace(calls=calls)
    if manifest.keeps_features:
        return solved_anew(version, manifest, ledger)
    programs = cached_programs(manifest.config, manifest.spec)
    state = refitting.with_joined_sums(programs, state, old, new)
    return Version(store, store.commit(manifest, state, ledger, programs.frozen), programs, state)


def undo(version: Version) -> Version:
    if not version.manifest.history:
        raise UserError(f"The model in {version.store.folder} has no earlier version to return to.")
    *history, last = version.manifest.history
    earlier = load_version(version.store, last.replace(history=tuple(history)))
    version.store.read_ledger(last)  # it must be whole before the newer one goes
    version.store.switch_to(earlier.manifest)
    return earlier


def recounted(manifest: Manifest, ledger: Ledger) -> tuple[Manifest, Ledger]:
    """Drops the classes with no image. An empty call stays, so the others keep their numbers."""
    is_kept = np.isin(np.arange(len(manifest.spec.class_names)), ledger.labels)
    names = [manifest.spec.class_names[label] for label in np.flatnonzero(is_kept)]
    ledger, calls = ledger.relabelled(np.cumsum(is_kept) - 1), []
    for number, call in enumerate(manifest.calls):
        labels = ledger.labels[ledger.calls == number]
        calls.append(Call(call.source, [names[k] for k in np.unique(labels)], len(labels)))
    return manifest.with_names(names).replace(calls=calls), ledger


def solved_anew(version: Version, manifest: Manifest, ledger: Ledger) -> Version:
    store, before, programs, state = version
    if manifest.spec.num_classes != before.spec.num_classes:
        programs = cached_programs(manifest.config, manifest.spec)
    state = refitting.refitted(programs, state, ledger)
    return Version(store, store.commit(manifest, state, ledger, programs.frozen), programs, state)


def _purged(manifest: Manifest) -> Manifest:
    calls = [call if call.images else Call("", [], 0) for call in manifest.calls]
    return manifest.replace(calls=calls, history=(), change="forget and purge")


def _clear_traces(version: Version, kept: Ledger) -> None:
    """Removes what may show forgotten images: evaluations, and their features in the cache."""
    store, manifest, programs, state = version
    for name in (PICTURE, PAGE):
        (store.folder / name).unlink(missing_ok=True)
    if programs.encoder:
        ledgers = map(store.read_ledger, (*manifest.history, manifest))
        ever = {digest for ledger in ledgers for digest in ledger.digests.tolist()}
        programs.encoder.forget(state, list(ever - set(kept.digests.tolist())))


def _label_of(name: object, manifest: Manifest) -> int:
    spellings = stored_spellings(manifest.learned_names)
    if clean_label(name) not in spellings:
        raise unknown("class", clean_label(name), manifest.learned_names)
    return manifest.spec.class_names.index(spellings[clean_label(name)])


def _new_name(typed: object, manifest: Manifest) -> str:
    names = manifest.spec.class_names
    if not (name := clean_label(typed)):
        raise UserError("A class needs a name. Give one.")
    name = stored_spellings(names).get(name, name)
    warn_of_twins([name] * (name not in names), names)
    return name


def _rows_of(images: inputs.Images, manifest: Manifest, ledger: Ledger) -> list[int]:
    """Finds images by their pixels or else, as when they are deleted, by where they came from."""
    by_digest, wanted, rows = ledger.rows_by_digest(), manifest.spec.image_format, []
    if not (images := inputs.one_by_one(images)):
        raise UserError("The list of images is empty, so the model is unchanged.")
    for index, image in enumerate(images):
        found, is_path = [], inputs.is_path(image)
        if not is_path or os.path.exists(image):
            items = inputs.as_items([image], wanted, False)
            for _, pixels in inputs.decoded_batches(items, wanted, False, shows_progress=False):
                found += [by_digest.get(digest, []) for digest in pixel_digests(pixels)]
        own = [row for each in found for row in each]
        if is_path and not own:
            places = os.fspath(image), os.path.abspath(image)
            below = os.path.join(places[1], ""), f"{places[0]}, "
            own = [i for i, at in enumerate(ledger.origins) if at in places or at.startswith(below)]
        elif own and (absent := found.count([])):
            logger.warning(
                "%d images in %s were never learned, and are passed over.", absent, image
            )
        if not own:
            name = os.fspath(image) if is_path else f"image {index}"
            raise UserError(f"The model has not learned {name}, and is unchanged. Check the path.")
        rows += own
    return rows
