"""One model from several that have the same features."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from cljax.config.checks import identity
from cljax.data.readers import check_class_count
from cljax.data.readers.names import warn_of_twins
from cljax.errors import UserError
from cljax.learner.corrections import Version, ledger_for, recounted, solved_anew
from cljax.learner.repeats import unlearned_rows
from cljax.learner.store import Store
from cljax.steps.closed_form import HEAD

_DECIDING = ("method.", "model.dtype", "model.input_size", "model.raw_inputs")


def merge(out: Store, versions: Sequence[Version]) -> Version:
    """The result is the model that the versions' calls would give, one after another."""
    if len(versions) < 2:
        raise UserError("Merging needs a new folder and two models or more. Name them all.")
    (first, *others), ledgers = versions, [ledger_for("merge", each) for each in versions]
    names, calls, ledger = list(first.manifest.spec.class_names), first.manifest.calls, ledgers[0]
    _require_empty(out)
    for other, own in zip(others, ledgers[1:], strict=True):
        _require_same_features(first, other)
        added = [name for name in other.manifest.spec.class_names if name not in names]
        warn_of_twins(added, names)
        names += added
        check_class_count(len(names), "The merged model")
        own = own.relabelled(np.array(list(map(names.index, other.manifest.spec.class_names))))
        rows = unlearned_rows(ledger, own, (), names, str(other.store.folder), out.folder)
        ledger = ledger.joined(own.replace(calls=own.calls + len(calls)).select(rows))
        calls = calls + other.manifest.calls
    manifest = first.manifest.with_names(names).replace(calls=calls, change="merge", history=())
    with out.locked():
        _require_empty(out)
        return solved_anew(first._replace(store=out), *recounted(manifest, ledger))


def _require_empty(out: Store) -> None:
    if out.read_manifest():
        raise UserError(
            f"{out.folder} holds a model. Name a new folder first, and then the models."
        )


def _require_same_features(first: Version, other: Version) -> None:
    def settings(version: Version) -> dict[str, Any]:
        config, spec = identity(version.manifest.config), version.manifest.spec
        fields = {path: value for path, value in config.items() if path.startswith(_DECIDING)}
        fields |= {"architecture": spec.pretrained_architecture, **spec.pretrained_options}
        network = version.programs.method.setup.network
        return (
            fields
            | dataclasses.asdict(spec.image_format)
            | {"scaling": (network.mean, network.std)}
        )

    def weights(version: Version) -> list[Any]:
        memory = {key: value for key, value in version.state.memory.items() if key not in HEAD}
        return jax.tree.leaves((version.state.params, version.state.batch_stats, memory))

    one, two, both = (
        settings(first),
        settings(other),
        f"{first.store.folder} and {other.store.folder}",
    )
    for key in one:
        if one[key] != two.get(key):
            raise UserError(
                f"{both} differ in {key}: {one[key]!r} and {two.get(key)!r}.\n"
                "Only models with the same backbone and settings can be merged."
            )
    if len(weights(first)) != len(weights(other)) or not all(
        map(np.array_equal, weights(first), weights(other))
    ):
        raise UserError(
            f"{both} have different backbones or patch filters.\n"
            "Only models with the same pretrained weights can be merged."
        )
