"""What `cljax info` says of a model. It reads no weights."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from cljax.learner.manifest import Manifest
from cljax.learner.store import Store


def describe_model(store: Store, manifest: Manifest) -> dict[str, Any]:
    """A class's count is None if the model never recorded it."""
    config, spec, ledger = manifest.config, manifest.spec, store.read_ledger(manifest)
    images = sum(call.images for call in manifest.calls)
    counts: Any = [None] * len(spec.class_names)
    if len(ledger) == images:
        counts = np.bincount(ledger.labels, minlength=len(counts)).tolist()
    elif config.method.name == "analytic":
        counts = store.read_array(manifest, "memory.statistics.counts").astype(int).tolist()
    by_name = dict(zip(spec.class_names, counts, strict=False))
    has_patches = config.method.name == "analytic" and ":" not in config.model.name
    own = config.model.init_from or ("patch features" if has_patches else config.model.name)
    return {
        "folder": os.fspath(store.folder),
        "method": config.method.name,
        "backbone": config.model.pretrained or own,
        "revision": spec.pretrained_revision,
        "image_shape": list(spec.image_shape),
        "keeps_features": manifest.keeps_features,
        "images": images,
        "bytes": sum(_sizes(store.folder)),
        "classes": {name: by_name[name] for name in manifest.learned_names},
        "calls": [dataclasses.asdict(call) for call in manifest.calls],
        "undo": [each.change for each in (manifest, *manifest.history[:0:-1]) if manifest.history],
    }


def _sizes(folder: epath.Path) -> Iterator[int]:
    for path in folder.iterdir():
        yield from _sizes(path) if path.is_dir() else [path.stat().length]
