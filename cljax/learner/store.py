"""The model folder: `model.json` names the current state, and is replaced last.

    model.json             format version, config, classes, and the learn calls so far
    states/N/state/        an Orbax checkpoint
    states/N/digests.npy   hashes of the images learned, to notice repeats

A run folder is read as a model too. Learning adds the files above and leaves the run's alone.
"""

import dataclasses
import io
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from cljax.config import resolve
from cljax.core import State
from cljax.data.tasks import DataSpec
from cljax.errors import CljaxError, UserError, first_line
from cljax.experiment.checkpoints import Checkpoints, load_state, read_record, save_state
from cljax.experiment.run_folder import RunFolder
from cljax.io.storage import FORMAT_VERSION, read_json, write_bytes, write_json

_OWN_NAMES = {"model.json", "states", "confusion.png"}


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
        self.folder = folder
        self._manifest, self._states = folder / "model.json", folder / "states"

    def read_manifest(self) -> Manifest | None:
        """Returns None for a folder in which a new model may be made."""
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"{self.folder} is a file. Give the model's folder first.")
        try:
            if self._manifest.exists():
                stored = read_json(self._manifest)
                config, spec = (
                    _portable(resolve(stored["config"])),
                    DataSpec.from_json(stored["spec"]),
                )
                return Manifest(config, spec, [Call(**c) for c in stored["calls"]], stored["state"])
            if RunFolder(self.folder).config.exists():
                return self._manifest_of_run()
        except CljaxError:
            raise
        except (KeyError, TypeError, ValueError, OSError) as error:
            raise self._damaged(error) from error
        names = {path.name for path in self.folder.iterdir()} if self.folder.exists() else set()
        # A first learn that was killed leaves at most `states/1`. Anything more is worth keeping.
        states = {path.name for path in self._states.iterdir()} if "states" in names else set()
        if states - {"1"}:
            raise self._damaged(FileNotFoundError("model.json is missing"))
        if any(not name.startswith(".") for name in names - _OWN_NAMES):
            raise UserError(
                f"{self.folder} holds other files and no model. "
                "Give the model's folder first; for a new model, an empty or a new one."
            )
        return None

    def _manifest_of_run(self) -> Manifest:
        run = RunFolder(self.folder)
        config = _portable(run.stored_config())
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

    def read_state(self, manifest: Manifest, abstract: State) -> State:
        try:
            return load_state(self.folder / manifest.state, abstract)[0]
        except CljaxError:
            raise
        except Exception as error:  # damage shows as almost any error
            raise self._damaged(error) from error

    def read_digests(self, manifest: Manifest | None) -> np.ndarray:
        if manifest is None or not manifest.state.startswith(self._states.name):
            return np.zeros(0, np.uint64)
        try:
            data = (self.folder / manifest.state).with_name("digests.npy").read_bytes()
            return np.load(io.BytesIO(data))
        except (OSError, ValueError, EOFError) as error:
            raise self._damaged(error) from error

    def commit(self, manifest: Manifest, state: State, digests: np.ndarray) -> Manifest:
        """Stores a new version beside the old one, switches to it, and removes the old one."""
        version = self._states / str(len(manifest.calls))
        manifest = dataclasses.replace(manifest, state=f"states/{version.name}/state")
        version.rmtree(missing_ok=True)  # left by a learn that was killed
        try:
            save_state(self.folder / manifest.state, state, {})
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
        for path in self._states.iterdir():
            if path.name.isdecimal() and path != version:
                path.rmtree(missing_ok=True)
        return manifest

    def _damaged(self, error: Exception) -> UserError:
        return UserError(
            f"The model in {self.folder} is damaged or incomplete ({first_line(error)}).\n"
            "Restore the whole folder from a copy."
        )


def _portable(config: ConfigDict) -> ConfigDict:
    """The number of devices that a model was trained on says nothing about this machine."""
    config.run.devices = 0
    return config
