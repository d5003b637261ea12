"""Reads the arrays of an Orbax checkpoint one at a time.

`ocp.load` holds all of them at once, and waits for every host to call it.
"""

from collections.abc import Callable

import numpy as np
import tensorstore as ts
from etils import epath

from cljax.io.paths import absolute, is_remote


def array_reader(checkpoint: epath.Path) -> Callable[[str], np.ndarray]:
    """Returns a function from an array's name to the array."""
    folder = absolute(checkpoint) / "state"
    if (folder / "manifest.ocdbt").exists():
        store = _open(folder)
    else:  # Orbax leaves the hosts' parts unmerged if it takes the folder's name for a pattern
        store = ts.KvStore.open("memory://").result()
        for part in map(_open, folder.glob("ocdbt.process_*")):
            for key in part.list().result():
                store[key] = part[key]

    def read(name: str) -> np.ndarray:
        return ts.open({"driver": "zarr3"}, kvstore=store / f"{name}/").result().read().result()

    return read


def _open(folder: epath.Path) -> ts.KvStore:
    base = {"driver": "file", "path": f"{folder}/"}
    if is_remote(folder):  # the driver depends on the kind of bucket, and must be the writer's
        from orbax.checkpoint._src.path.gcs_utils import get_kvstore_for_gcs

        base = get_kvstore_for_gcs(folder)
    return ts.KvStore.open({"driver": "ocdbt", "base": base}).result()
