"""The model folder: `model.json` names the current state, and is replaced last.

    model.json             format version, config, classes, and the learn calls so far
    states/N/state/        an Orbax checkpoint
    states/N/digests.npy   hashes of the images learned, to notice repeats
    states/unfinished      only until the first `model.json` is written

A run folder is read as a model too. Learning adds the files above and leaves the run's alone.
"""

import contextlib
import dataclasses
import io
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from cljax.config import resolve
from cljax.core import State
from cljax.data.tasks import DataSpec
from cljax.errors import CljaxError, UserError, first_line
from cljax.experiment.checkpoints import Checkpoints
from cljax.experiment.run_folder import RunFolder
from cljax.experiment.states import Abstract, load_state, read_record, save_state
from cljax.io.arrays import array_reader
from cljax.io.storage import FORMAT_VERSION, absolute, read_json, write_bytes, write_json

_OWN_NAMES = {"model.json", "states", "confusion.png"}
_UNFINISHED = "unfinished"


@dataclasses.dataclass(frozen=True)
class Call:
    """One learn call, or one task of a run."""

    source: str
    classes: list[str]
    images: int


@dataclasses.dataclass(frozen=True)
class Manifest:
    """`state` is the checkpoint's path within the folder."""

    config: ConfigDict
    spec: DataSpec
    calls: list[Call]
    state: str


class Store:
    def __init__(self, folder: epath.Path) -> None:
        self.folder = absolute(folder)
        self._manifest, self._states = self.folder / "model.json", self.folder / "states"

    def read_manifest(self) -> Manifest | None:
        """Returns None for a folder in which a new model may be made."""
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"{self.folder} is a file. Give the model's folder first.")
        with self._reading():
            # Listed first: a learn that ends meanwhile writes model.json before it drops its mark.
            states = {path.name for path in self._states.glob("*")}
            if self._manifest.exists():
                return self._stored_manifest()
            if states and _UNFINISHED not in states:
                raise UserError(
                    f"{self.folder} holds states/ but no model.json, which names its classes.\n"
                    "Restore model.json from a copy, or use another folder."
                )
            if RunFolder(self.folder).config.exists():
                return self._manifest_of_run()
            names = {path.name for path in self.folder.glob("*")}
        if names - _OWN_NAMES:
            raise UserError(
                f"{self.folder} holds other files and no model. "
                "Give the model's folder first; for a new model, an empty or a new one."
            )
        return None

    def _stored_manifest(self) -> Manifest:
        stored = read_json(self._manifest)
        config, spec = _portable(resolve(stored["config"])), DataSpec.from_json(stored["spec"])
        manifest = Manifest(config, spec, [Call(**c) for c in stored["calls"]], stored["state"])
        if fault := _fault_in_classes(manifest, self.folder / manifest.state):
            raise UserError(
                f"The classes in {self._manifest} do not fit the model: {fault}.\n"
                'Undo the edit. A class may be renamed, alike in "class_names" and in "calls".'
            )
        return manifest

    def _manifest_of_run(self) -> Manifest:
        run = RunFolder(self.folder)
        config = _portable(resolve(run.stored_config()))
        if not run.results.exists():
            raise UserError(f"The run in {self.folder} is unfinished. Resume it with cljax train.")
        calls = [
            Call(config.data.source, task["classes"], task["train_size"])
            for task in read_json(run.results)["tasks"]
        ]
        state = f"{run.checkpoints.name}/{max(Checkpoints(run.checkpoints).numbers())}"
        return Manifest(
            config, DataSpec.from_json(read_record(self.folder / state)["spec"]), calls, state
        )

    def read_state(self, manifest: Manifest, abstract: Abstract) -> State:
        with self._reading():
            return load_state(self.folder / manifest.state, abstract)[0]

    def read_digests(self, manifest: Manifest | None) -> np.ndarray:
        if manifest is None or not manifest.state.startswith(self._states.name):
            return np.zeros(0, np.uint64)
        with self._reading():
            data = (self.folder / manifest.state).with_name("digests.npy").read_bytes()
            return np.load(io.BytesIO(data))

    def commit(self, manifest: Manifest, state: State, digests: np.ndarray) -> Manifest:
        """Stores a new version beside the old one, reads it back, and only then switches to it."""
        if self._manifest.exists():
            number = int(read_json(self._manifest)["state"].split("/")[1]) + 1
        else:  # the mark tells what a kill leaves from a model that has lost its model.json
            number = len(manifest.calls)
            write_bytes(self._states / _UNFINISHED, b"")
        version = self._states / str(number)
        manifest = dataclasses.replace(manifest, state=f"states/{version.name}/state")
        version.rmtree(missing_ok=True)  # left by a learn that was killed
        try:
            save_state(self.folder / manifest.state, state, {"labels": _labels_by_call(manifest)})
            array = io.BytesIO()
            np.save(array, digests)
            write_bytes(version / "digests.npy", array.getvalue())
        except BaseException:
            version.rmtree(missing_ok=True)
            raise
        stored: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "state": manifest.state,
            "calls": [dataclasses.asdict(call) for call in manifest.calls],
            "spec": dataclasses.asdict(manifest.spec),
            "config": manifest.config.to_dict(),
        }
        write_json(self._manifest, stored)
        (self._states / _UNFINISHED).unlink(missing_ok=True)
        for path in self._states.iterdir():
            if path.name.isdecimal() and path != version:
                path.rmtree(missing_ok=True)
        return manifest

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except CljaxError:
            raise
        except Exception as error:  # damage shows as almost any error
            raise UserError(
                f"The model in {self.folder} is damaged or incomplete ({first_line(error)}).\n"
                "Restore the whole folder from a copy."
            ) from error


def _labels_by_call(manifest: Manifest) -> list[list[int]]:
    labels = {name: label for label, name in enumerate(manifest.spec.class_names)}
    return [[labels[name] for name in call.classes] for call in manifest.calls]


def _fault_in_classes(manifest: Manifest, checkpoint: epath.Path) -> str | None:
    """The state knows a class only by its place in `class_names`."""
    names = manifest.spec.class_names
    learned = [name for call in manifest.calls for name in call.classes]
    if odd := [name for name in (*names, *learned) if not isinstance(name, str)]:
        return f"{odd[0]!r} is not text in quotes"
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        return f'"class_names" has {twice[0]!r} twice'
    if absent := set(learned) - set(names):
        return f'"calls" has {min(absent)!r}, which "class_names" lacks'
    record, is_seen = read_record(checkpoint), array_reader(checkpoint)("seen_classes")
    if len(is_seen) != manifest.spec.num_classes or is_seen[len(names) :].any():
        return f'"class_names" has {len(names)} names for {len(is_seen)} classes'
    if "labels" in record and record["labels"] != _labels_by_call(manifest):
        return 'the order of "class_names" or the content of "calls" has changed'
    return None


def _portable(config: ConfigDict) -> ConfigDict:
    """The number of devices that a model was trained on says nothing about this machine."""
    config.run.devices = 0
    return config
