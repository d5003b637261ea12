"""Writing files so that a kill or a full disk leaves the old content, locally or in a bucket."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import platformdirs
from etils import epath

from cljax.errors import CljaxError, UserError, first_line

if TYPE_CHECKING:
    from cljax.io.lease import Lease

FORMAT_VERSION = 1

_leases: dict[epath.Path, "Lease"] = {}  # those that this process holds, by folder


def cache_dir() -> Path:
    folder = os.environ.get("CLJAX_CACHE_DIR") or platformdirs.user_cache_path("cljax")
    return Path(folder).expanduser()


def is_remote(path: os.PathLike[str] | str) -> bool:
    return "://" in os.fspath(path)


def absolute(path: os.PathLike[str] | str) -> epath.Path:
    """Orbax refuses relative paths."""
    if not is_remote(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    if not os.fspath(path).startswith("gs://"):
        raise UserError(f"cljax cannot write to {path}. Use a local folder or a gs:// path.")
    import fsspec

    # gcsfs would keep listings for ever, and miss what Orbax and other hosts write.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return epath.Path(path)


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
    for folder, lease in _leases.items():
        if lease.is_lost and path.is_relative_to(folder):
            raise CljaxError(
                f"Another cljax process took over {folder} while this one was stalled. "
                "Let that one finish."
            )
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


def append_bytes(path: epath.Path, data: bytes) -> None:
    """For logs whose reader puts up with a last entry that was cut short."""
    try:
        if is_remote(path):  # an object cannot grow
            write_bytes(path, (path.read_bytes() if path.exists() else b"") + data)
            return
        path.parent.mkdir(exist_ok=True)
        with open(path, "ab") as file:
            file.write(data)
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
    """Creates `folder` and keeps other processes out. A process that dies blocks no later one."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_leased(folder) if is_remote(folder) else _locked(folder))
        except filelock.Timeout as error:
            raise UserError(
                f"Another cljax process is working in {folder}. Wait for it, or use another folder."
            ) from error
        except OSError as error:
            raise UserError(
                f"Cannot write to {folder}: {error.strerror or first_line(error)}. "
                "Use another folder."
            ) from error
        yield


@contextlib.contextmanager
def _locked(folder: epath.Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock", blocking=False):
        yield


@contextlib.contextmanager
def _leased(folder: epath.Path) -> Iterator[None]:
    from cljax.io.lease import Held, Lease

    lease = Lease(folder)
    try:
        lease.acquire()
    except Held as error:
        raise filelock.Timeout(os.fspath(folder)) from error
    _leases[folder] = lease
    try:
        yield
    finally:
        del _leases[folder]
        lease.release()
