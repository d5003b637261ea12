"""Writing files so that a kill or a full disk leaves the old content, locally or in a bucket."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import filelock
from etils import epath

from cljax.errors import CljaxError, UserError, first_line

FORMAT_VERSION = 1


def is_remote(path: os.PathLike[str] | str) -> bool:
    return "://" in os.fspath(path)


def absolute(path: os.PathLike[str] | str) -> epath.Path:
    """Orbax refuses relative paths."""
    return epath.Path(path if is_remote(path) else os.path.abspath(os.path.expanduser(path)))


def check_format_version(version: int, path: epath.Path) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this cljax reads up to version "
            f"{FORMAT_VERSION}. Upgrade cljax."
        )


def write_failure(path: epath.Path, error: Exception) -> CljaxError:
    causes = ("No space left on device", "Disk quota exceeded", "File too large")
    cause = next((cause for cause in causes if cause in str(error)), first_line(error))
    return CljaxError(
        f"Cannot write {path}: {cause}.\n"
        "What was saved before is whole. Make room there, and run the same command again."
    )


def write_bytes(path: epath.Path, data: bytes) -> None:
    try:
        if is_remote(path):  # an object appears whole by itself
            path.write_bytes(data)
            return
        partial = path.with_name(f".{path.name}.partial")
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise write_failure(path, error) from error


def write_json(path: epath.Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def read_json(path: epath.Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {path}: {first_line(error)}. Restore it from a copy."
        ) from error
    if not isinstance(value, dict):
        raise UserError(f"{path} was not written by cljax. Choose another folder.")
    check_format_version(value.get("format_version", FORMAT_VERSION), path)
    return value


@contextlib.contextmanager
def exclusive(folder: epath.Path) -> Iterator[None]:
    """Creates `folder` and keeps other processes out. The system frees the lock if this one dies."""
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise UserError(
            f"Another cljax process is working in {folder}. Wait for it, or use another folder."
        ) from error
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder}: {error.strerror}. Use another folder."
        ) from error
    try:
        yield
    finally:
        lock.release()
