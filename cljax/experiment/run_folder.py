"""The files of a run, and the rule that a folder belongs to one config. Imports no JAX."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from cljax.config.checks import identity, known_fields, resolve, without_later_defaults
from cljax.config.schema import flatten
from cljax.errors import UserError
from cljax.experiment.metrics import with_pooled
from cljax.io.storage import absolute, read_json

_DIFFERENCES_SHOWN = 4
_MEANINGS = {
    "code": "your own code",
    "fit.program": "the method, the network or the optimiser",
    "fit.data": "the tasks' images or labels",
}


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
        if "fit" in stored:
            raise UserError(
                f"{self.path} was written by cljax.fit, from a network and arrays that only its "
                "program has. Call cljax.fit again as then, and it returns the run."
            )
        return resolve(stored, imports=False)

    def _differences(self, config: ConfigDict) -> list[str]:
        wanted = identity(config)
        if "fit" in config:
            stored = flatten(read_json(self.config))
            if stored.get("fit.versions") != wanted["fit.versions"]:  # they lower differently
                stored |= {path: wanted[path] for path in ("fit.versions", "fit.program")}
        else:  # a user's method once had only the fields that were set, and no digest
            stored = identity(self.stored_config())
            fields = known_fields(wanted)
            stored = {k: fields[k].default for k in wanted.keys() & fields.keys()} | stored
            if not (stored["code"] and wanted["code"]):
                stored["code"] = wanted["code"]
        paths = [path for path in stored | wanted if stored.get(path) != wanted.get(path)]
        if paths == ["code"]:
            raise UserError(
                f"Your method's or network's code was edited after the run in {self.path} began.\n"
                'Use another --workdir or, if the edit changes no result, delete "code" from its '
                "config.json."
            )
        return [
            _MEANINGS.get(path, f"{path}: {stored.get(path)!r} there, {wanted.get(path)!r} here")
            for path in sorted(paths, key=lambda path: (path != "method.name", path))
        ]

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
        results = with_pooled(read_json(self.results)) if self.results.exists() else None
        if differences := self._differences(config):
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
    text = json.dumps(without_later_defaults(identity(config)), sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()
    return f"runs/{config.method.name.rpartition(':')[2]}-{config.benchmark}-{digest[:6]}"


def run_title(config: Mapping[str, Any]) -> str:
    method = config["method"]
    names = [method[key].rpartition(":")[2] for key in ("base", "name") if key in method]
    return f"{' + '.join(names)} on {config['benchmark']}, seed {config['seed']}"
