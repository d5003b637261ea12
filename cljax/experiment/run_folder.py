"""The files of a run, and the rule that a folder belongs to one config. Imports no JAX."""

import hashlib
import json
import os
from typing import Any

from ml_collections import ConfigDict

from cljax.config.checks import identity, resolve
from cljax.errors import UserError
from cljax.io.storage import absolute, read_json

_DIFFERENCES_SHOWN = 4


class RunFolder:
    def __init__(self, path: os.PathLike[str] | str) -> None:
        self.path = absolute(path)
        self.config = self.path / "config.json"
        self.results = self.path / "results.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.task_states = self.path / "tasks"
        self.tensorboard = self.path / "tensorboard"
        self.profile = self.path / "profile"
        self.matrix_picture = self.path / "accuracy_matrix.png"

    def stored_config(self) -> ConfigDict:
        """Fields that did not exist when the run was stored get their defaults."""
        stored = read_json(self.config)
        if not {"method", "scenario", "data"} <= stored.keys():
            raise UserError(f"{self.config} was not written by cljax. Choose another folder.")
        return resolve(stored)

    def finished_results(self, config: ConfigDict) -> dict[str, Any] | None:
        """Returns the results if the run has ended. Raises if the folder holds something else."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Give a folder as the workdir.")
        if not self.config.exists():
            for path in (self.results, self.metrics, self.checkpoints, self.path / "model.json"):
                if path.exists():
                    raise UserError(
                        f"{self.path} holds {path.name} but no run. Use another workdir."
                    )
            return None
        results = read_json(self.results) if self.results.exists() else None
        stored, wanted = identity(self.stored_config()), identity(config)
        differences = [
            f"{path}: {stored.get(path)!r} there, {wanted.get(path)!r} here"
            for path in sorted(stored | wanted, key=lambda path: (path != "method.name", path))
            if stored.get(path) != wanted.get(path)
        ]
        if differences:
            more = len(differences) - _DIFFERENCES_SHOWN
            shown = "; ".join(differences[:_DIFFERENCES_SHOWN])
            raise UserError(
                f"{self.path} holds a run with another config:\n  {shown}"
                f"{f'; and {more} more' if more > 0 else ''}\n"
                "Use another --workdir, or the same settings to resume."
            )
        return results


def default_workdir(config: ConfigDict) -> str:
    """Returns a folder under `runs/` that is the same for the same resolved config."""
    digest = hashlib.sha256(json.dumps(identity(config), sort_keys=True).encode()).hexdigest()
    return f"runs/{config.method.name.rpartition(':')[2]}-{config.benchmark}-{digest[:6]}"
