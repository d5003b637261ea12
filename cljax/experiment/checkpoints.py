"""Numbered Orbax checkpoints: a state, a JSON record, and a checksum over both."""

import contextlib
import json
import logging
import zlib
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from cljax.core import State
from cljax.errors import CljaxError, Diverged, UserError, first_line
from cljax.io.arrays import array_reader
from cljax.io.paths import absolute, check_fit_for_states, is_remote
from cljax.io.storage import FORMAT_VERSION, check_format_version, write_failure
from cljax.training.devices import largest_over_hosts, on_every_host, to_host

_KEPT = 2  # the newest, and one to fall back on
_METADATA_FILE = "_CHECKPOINT_METADATA"
_COMMIT_FILE = "commit_success.txt"  # Orbax writes it last in a bucket, which cannot rename
# One thread for all runs in the process, because Orbax numbers its saves globally.
_WRITER = ThreadPoolExecutor(1)

logger = logging.getLogger(__name__)


def _named_leaves(state: State) -> dict[str, Any]:
    """Flattens the state by path. Orbax refuses empty arrays, and they hold nothing anyway."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
        if leaf.size
    }


def _checksum(arrays_by_name: Iterable[np.ndarray], record: str) -> int:
    checksum = zlib.crc32(record.encode())
    for array in arrays_by_name:
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _finite_copy(state: State) -> dict[str, np.ndarray]:
    """Returns the arrays in the order of their names."""
    arrays = dict(sorted(to_host(_named_leaves(state)).items()))
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise Diverged(f"{name} is no longer finite")
    return arrays


def save_state(path: epath.Path, state: State, record: dict[str, Any]) -> None:
    """Writes one checkpoint, whole or not at all, and reads it back. Every host must call it."""
    _WRITER.submit(lambda: None).result()  # lets the saves before it end
    _write(absolute(path), _finite_copy(state), json.dumps(record))


def _write(path: epath.Path, arrays: dict[str, np.ndarray], text: str) -> None:
    """Of NumPy arrays Orbax writes the first host's, which are those that the checksum is of.

    Of arrays on devices it would take a slice from each replica, and replicas can drift apart.
    """
    checksum = _checksum(arrays.values(), text)
    metadata: Any = {"format_version": FORMAT_VERSION, "checksum": checksum, "record": text}
    try:
        ocp.save(path, arrays, custom_metadata=metadata)  # type: ignore[arg-type]
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        raise write_failure(path, error) from error

    def read_back() -> None:
        try:
            _verify(_metadata(path), map(array_reader(path), arrays))
        except Exception as error:  # damage shows as almost any error
            raise CljaxError(
                f"{path} was written, but cannot be read back ({first_line(error)}).\n"
                "What was saved before is whole. Check the disk, or use another folder."
            ) from error

    # A network file system may go on denying the new files to the other hosts.
    on_every_host(read_back if jax.process_index() == 0 else lambda: None)


def _verify(metadata: dict[str, Any], arrays_by_name: Iterable[np.ndarray]) -> None:
    if _checksum(arrays_by_name, metadata["record"]) != metadata["checksum"]:
        raise ValueError("its checksum does not match")


def read_record(path: epath.Path) -> dict[str, Any]:
    return json.loads(_metadata(path)["record"])


def _metadata(path: epath.Path) -> dict[str, Any]:
    check_fit_for_states(path)
    # Orbax's own reader opens every array, and logs a traceback for each unmerged one.
    metadata = json.loads((absolute(path) / _METADATA_FILE).read_bytes())["custom_metadata"]
    check_format_version(metadata["format_version"], path)
    return metadata


def load_state(path: epath.Path, abstract: State) -> tuple[State, dict[str, Any]]:
    """Reads a checkpoint into the shapes and shardings of `abstract`, whatever wrote it."""
    metadata, read, arrays = _metadata(path), array_reader(path), {}
    for name, leaf in sorted(_named_leaves(abstract).items()):
        array = arrays[name] = read(name)
        if (array.dtype, array.shape) != (leaf.dtype, leaf.shape):
            raise ValueError(f"{name} is {array.dtype}{array.shape}, not {leaf.dtype}{leaf.shape}")
    _verify(metadata, arrays.values())

    def restored(key_path: Any, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        name = jax.tree_util.keystr(key_path, simple=True, separator=".")
        array = arrays.pop(name) if leaf.size else np.zeros(leaf.shape, leaf.dtype)
        return jax.make_array_from_callback(leaf.shape, leaf.sharding, lambda index: array[index])

    return jax.tree.map_with_path(restored, abstract), json.loads(metadata["record"])


class Checkpoints:
    """The checkpoints of one run. Only the process that holds the run's lock may save."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = absolute(folder)
        self._sound: list[int] = []
        self._newest: int | None = None
        self._writing: Future[None] | None = None

    def _entries(self) -> dict[epath.Path, int]:
        """Every save with its number, the unfinished ones too."""
        paths = self._folder.iterdir() if self._folder.exists() else ()
        stems = {path: path.name.partition(".")[0] for path in paths}
        return {path: int(stem) for path, stem in stems.items() if stem.isdecimal()}

    def numbers(self) -> list[int]:
        """Returns those of the saves that were finished, oldest first."""
        return sorted(
            number
            for path, number in self._entries().items()
            if path.name.isdecimal() and (not is_remote(path) or (path / _COMMIT_FILE).exists())
        )

    def path(self, number: int) -> epath.Path:
        return self._folder / str(number)

    def restore(self, abstract: State) -> tuple[State, dict[str, Any]] | None:
        """Returns the newest sound checkpoint, or None if the run has none yet."""
        numbers, cause = self.numbers(), "on another host"
        for number in reversed(numbers):
            try:
                restored = load_state(self.path(number), abstract)
            except CljaxError:
                raise
            except Exception as error:  # damage shows as almost any error
                restored, cause = None, first_line(error)
            if not largest_over_hosts([restored is None])[0]:
                self._sound = [number]
                return restored
            if number != numbers[0]:
                logger.warning(
                    "Checkpoint %s is damaged (%s). Using the one before.", self.path(number), cause
                )
        if numbers:
            raise UserError(
                f"No checkpoint in {self._folder} can be read ({cause}).\n"
                "Restore the folder from a copy, or delete it to train from the start."
            )
        return None

    def save(self, state: State, record: dict[str, Any]) -> None:
        """On a single host this only copies the state, and a thread writes the copy."""
        self.wait()
        if self._newest is None:
            (self._newest,) = largest_over_hosts([max(self._entries().values(), default=0)])
        self._newest += 1
        arrays, text = _finite_copy(state), json.dumps(record)
        # Between hosts Orbax uses the devices, and must not get in between the training's steps.
        if jax.process_count() > 1:
            self._commit(self._newest, arrays, text)
        else:
            self._writing = _WRITER.submit(self._commit, self._newest, arrays, text)

    def wait(self) -> None:
        """Returns once the last save is complete, or raises its error."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _commit(self, number: int, arrays: dict[str, np.ndarray], text: str) -> None:
        try:
            _write(self.path(number), arrays, text)
        except CljaxError:
            # Orbax may still be writing there. The next save removes what this misses.
            with contextlib.suppress(OSError):
                self._remove(keep=[each for each in self.numbers() if each != number])
            raise
        self._sound = [*self._sound, number][-_KEPT:]
        self._remove(keep=self._sound)

    def _remove(self, keep: list[int]) -> None:
        """Also removes what killed or failed saves left behind."""
        if jax.process_index() == 0:
            for path in self._entries():
                if path.name not in map(str, keep):
                    path.rmtree(missing_ok=True)
