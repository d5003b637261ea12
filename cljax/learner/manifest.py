"""The content of `model.json`."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from cljax.config import resolve
from cljax.data.tasks import DataSpec
from cljax.io.storage import FORMAT_VERSION


@dataclasses.dataclass(frozen=True)
class Call:
    """One learn call, or one task of a run."""

    source: str
    classes: list[str]
    images: int


@dataclasses.dataclass(frozen=True)
class Manifest:
    """One version of a model.

    Attributes:
      state: the checkpoint's path within the folder.
      change: what led to this version, in words.
      keeps_features: whether its ledger has each image's features.
      history: the earlier versions that `undo` can return to, oldest first.
    """

    config: ConfigDict
    spec: DataSpec
    calls: list[Call]
    state: str
    change: str = ""
    keeps_features: bool = False
    history: tuple["Manifest", ...] = ()

    def replace(self, **changes: Any) -> "Manifest":
        return dataclasses.replace(self, **changes)

    def with_names(self, names: Any) -> "Manifest":
        return self.replace(spec=dataclasses.replace(self.spec, class_names=tuple(names)))

    @property
    def learned_names(self) -> list[str]:
        """A run may have left some of its data's classes out."""
        learned = {name for call in self.calls for name in call.classes}
        return [name for name in self.spec.class_names if name in learned]

    def labels_by_call(self) -> list[list[int]]:
        labels = {name: label for label, name in enumerate(self.spec.class_names)}
        return [[labels[name] for name in call.classes] for call in self.calls]

    def to_json(self) -> dict[str, Any]:
        def version(each: Manifest) -> dict[str, Any]:
            return {
                "state": each.state,
                "change": each.change,
                "calls": [dataclasses.asdict(call) for call in each.calls],
                "spec": dataclasses.asdict(each.spec),
            }

        return {
            "format_version": FORMAT_VERSION,
            **version(self),
            "keeps_features": self.keeps_features,
            "config": self.config.to_dict(),
            "history": [version(each) for each in self.history],
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Manifest":
        config, keeps_features = model_config(stored["config"]), stored.get("keeps_features", False)

        def version(each: Mapping[str, Any]) -> Manifest:
            spec, calls = DataSpec.from_json(each["spec"]), [Call(**c) for c in each["calls"]]
            return cls(config, spec, calls, each["state"], each.get("change", ""), keeps_features)

        return version(stored).replace(history=tuple(map(version, stored.get("history", ()))))

    def fault_in_classes(self, record: Mapping[str, Any], is_seen: np.ndarray) -> str | None:
        """The state, with this record and these classes, knows a class only by its place."""
        names = self.spec.class_names
        learned = [name for call in self.calls for name in call.classes]
        if odd := [name for name in (*names, *learned) if not isinstance(name, str)]:
            return f"{odd[0]!r} is not text in quotes"
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            return f'"class_names" has {twice[0]!r} twice'
        if absent := set(learned) - set(names):
            return f'"calls" has {min(absent)!r}, which "class_names" lacks'
        if len(is_seen) != self.spec.num_classes or is_seen[len(names) :].any():
            return f'"class_names" has {len(names)} names for {len(is_seen)} classes'
        if "labels" in record and record["labels"] != self.labels_by_call():
            return 'the order of "class_names" or the content of "calls" has changed'
        return None


def model_config(stored: Mapping[str, Any]) -> ConfigDict:
    """Resolves a stored config for this machine, whatever devices it was trained on."""
    config = resolve(stored)
    config.run.devices = 0
    if config.method.name == "analytic" and "head" not in stored["method"]:
        config.method.head = "ridge"  # the only one that version 0.1.0 had
    return config
