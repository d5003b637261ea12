"""The model folder: `model.json` names the current version, and is replaced last.

    model.json             format version, config, classes, learn calls, and earlier versions
    states/N/state/        an Orbax checkpoint
    states/N/images.npz    the ledger; version 0.1.0 wrote digests.npy
    states/backbone-*/     a frozen backbone, to which the checkpoints link
    states/unfinished      only until the first `model.json` is written

A run folder is read as a model too. Learning adds the files above and leaves the run's alone.
"""

import contextlib
import io
import json
import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from cljax.core import State
from cljax.data.tasks import DataSpec
from cljax.errors import CljaxError, UserError, first_line
from cljax.experiment import states
from cljax.experiment.checkpoints import Checkpoints
from cljax.experiment.run_folder import RunFolder
from cljax.io.arrays import array_reader
from cljax.io.storage import absolute, exclusive, read_json, write_bytes, write_json
from cljax.learner.ledger import Ledger
from cljax.learner.manifest import Call as Call
from cljax.learner.manifest import Manifest as Manifest
from cljax.learner.manifest import model_config

PICTURE, PAGE = "confusion.png", "evaluation.html"
UNDO_STEPS = 10
_OWN_NAMES = {"model.json", "states", PICTURE, PAGE}
_UNFINISHED, _LEDGER = "unfinished", "images.npz"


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
            versions = {path.name for path in self._states.glob("*")}
            if self._manifest.exists():
                return self._stored_manifest()
            if versions and _UNFINISHED not in versions:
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

    def require_manifest(self) -> Manifest:
        if (manifest := self.read_manifest()) is None:
            raise UserError(
                f"There is no model in {self.folder}. Make one: cljax learn MODEL_DIR DATA"
            )
        return manifest

    def _stored_manifest(self) -> Manifest:
        manifest = Manifest.from_json(read_json(self._manifest))
        record = states.read_record(self.folder / manifest.state)
        if fault := manifest.fault_in_classes(record, self.read_array(manifest, "seen_classes")):
            raise UserError(
                f"The classes in {self._manifest} do not fit the model: {fault}.\n"
                "Undo the edit. To rename a class, use cljax rename."
            )
        return manifest

    def _manifest_of_run(self) -> Manifest:
        run = RunFolder(self.folder)
        run.stored_config()  # refuses what is not a run of cljax train
        config = model_config(read_json(run.config))
        if not run.results.exists():
            raise UserError(f"The run in {self.folder} is unfinished. Resume it with cljax train.")
        calls = [
            Call(config.data.source, task["classes"], task["train_size"])
            for task in read_json(run.results)["tasks"]
        ]
        state = f"{run.checkpoints.name}/{max(Checkpoints(run.checkpoints).numbers())}"
        spec = DataSpec.from_json(states.read_record(self.folder / state)["spec"])
        return Manifest(config, spec, calls, state)

    def read_state(self, manifest: Manifest, abstract: states.Abstract) -> State:
        with self._reading():
            return states.load_state(self.folder / manifest.state, abstract)[0]

    def read_array(self, manifest: Manifest, name: str) -> np.ndarray:
        with self._reading():
            return array_reader(self.folder / manifest.state)(name)

    def read_ledger(self, manifest: Manifest | None) -> Ledger:
        if manifest is None or not manifest.state.startswith(self._states.name):
            return Ledger.bare()
        version = (self.folder / manifest.state).parent
        with self._reading():
            if manifest.keeps_features or (version / _LEDGER).exists():
                return Ledger.from_bytes((version / _LEDGER).read_bytes())
            older = np.load(io.BytesIO((version / "digests.npy").read_bytes()))
        labels = {name: label for label, name in enumerate(manifest.spec.class_names)}
        return Ledger.bare().replace(older=older, older_labels=labels)

    @contextlib.contextmanager
    def locked(self) -> Iterator[Manifest | None]:
        """Keeps other writers out, and clears away what a killed one left."""
        with exclusive(self.folder):
            if (manifest := self.read_manifest()) and self._manifest.exists():
                self._tidy(manifest)
            yield manifest

    def commit(
        self, manifest: Manifest, state: State, ledger: Ledger, frozen: frozenset[str]
    ) -> Manifest:
        """Stores a new version beside the earlier ones, reads it back, and only then switches.

        Of the arrays named in `frozen`, the backbone's are stored once for all versions.
        """
        if not self._manifest.exists():
            # The mark tells what a kill leaves from a model that has lost its model.json.
            write_bytes(self._states / _UNFINISHED, b"")
            self._remove_all_but({_UNFINISHED})
        present = {path.name for path in self._states.iterdir()}
        number = 1 + max(map(int, filter(str.isdecimal, present)), default=0)
        manifest = manifest.replace(state=f"states/{number}/state")
        shared = {name for name in frozen if name.startswith("params.backbone.")}
        try:
            link = self._link(states.finite_copy(state, shared.__contains__), present)
            arrays = states.finite_copy(state, lambda name: name not in shared)
            record = json.dumps({"labels": manifest.labels_by_call()})
            states.write_arrays(self.folder / manifest.state, arrays, record, link)
            write_bytes(self._states / str(number) / _LEDGER, ledger.to_bytes())
        except BaseException:
            with contextlib.suppress(OSError):
                self._remove_all_but(present)
            raise
        return self.switch_to(manifest)

    def _link(self, backbone: states.Arrays, present: set[str]) -> dict[str, Any] | None:
        states.WRITER.submit(lambda: None).result()  # lets the saves before this one end
        if not backbone:
            return None
        checksum = states.checksum_of(backbone.values(), "{}")
        if (name := f"backbone-{checksum:08x}") not in present:
            states.write_arrays(self._states / name, backbone, "{}")
        return {"names": list(backbone), "checksum": checksum, "path": f"../../{name}"}

    def switch_to(self, manifest: Manifest) -> Manifest:
        manifest = manifest.replace(history=manifest.history[-UNDO_STEPS:])
        write_json(self._manifest, manifest.to_json())
        self._tidy(manifest)
        return manifest

    def _tidy(self, manifest: Manifest) -> None:
        needed = set()
        for version in (*manifest.history, manifest):
            # Damage to an earlier version is for `undo` to report.
            with contextlib.suppress(OSError, ValueError, KeyError):
                if version.state.startswith(self._states.name):
                    needed.add(version.state.split("/")[1])
                    link = states.read_metadata(self.folder / version.state).get("frozen")
                    needed |= {posixpath.basename(link["path"])} if link else set()
        self._remove_all_but(needed)

    def _remove_all_but(self, names: set[str]) -> None:
        for path in self._states.iterdir() if self._states.exists() else ():
            is_own = path.name.isdecimal() or path.name.startswith(("backbone-", _UNFINISHED))
            if is_own and path.name not in names:
                path.rmtree(missing_ok=True) if path.is_dir() else path.unlink(missing_ok=True)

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


def successor(before: Manifest, change: str) -> Manifest:
    """Returns `before` as the start of the next version, with itself in its history."""
    return before.replace(change=change, history=(*before.history, before.replace(history=())))
