"""A frozen backbone's features on disk, shared by all runs of this user."""

import contextlib
import logging
import os
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import diskcache
import numpy as np

from cljax.errors import UserError
from cljax.io.storage import cache_dir

_LIMIT_VARIABLE, _USUAL_LIMIT_MB = "CLJAX_FEATURE_CACHE_MB", 4096

logger = logging.getLogger(__name__)


def feature_folder() -> Path:
    return cache_dir() / "features"


def limit_bytes() -> int:
    text = os.environ.get(_LIMIT_VARIABLE, "").strip() or str(_USUAL_LIMIT_MB)
    if not text.isdecimal():
        raise UserError(f"{_LIMIT_VARIABLE} is {text!r}. Give whole megabytes, or 0 for no cache.")
    return int(text) * 2**20


def _checksum(key: bytes, row: bytes) -> bytes:
    return zlib.crc32(key + row).to_bytes(4, "little")


class FeatureCache:
    """Maps keys to float32 rows, in SQLite. Past its limit, the oldest entries leave.

    It only saves time, so when it cannot be used it warns once and holds nothing.
    """

    def __init__(self) -> None:
        self._limit = limit_bytes()
        self._cache: Any = None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[None]:
        try:
            if self._cache is None and self._limit:
                self._cache = diskcache.Cache(os.fspath(feature_folder()), size_limit=self._limit)
        except (OSError, sqlite3.Error) as error:
            self._give_up(error)
        try:
            yield
        except (OSError, sqlite3.Error, diskcache.Timeout) as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._limit, self._cache = 0, None
        message = "Going on without the feature cache in %s (%s). cljax cache --clear may mend it."
        logger.warning(message, feature_folder(), error)

    def get(self, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        """Returns the rows of those keys that it has. A damaged row counts as absent."""
        found = {}
        with self._opened():
            for key in keys if self._cache is not None else ():
                data = self._cache.get(key)
                if isinstance(data, bytes) and data[:4] == _checksum(key, data[4:]):
                    found[key] = np.frombuffer(data[4:], "<f4")
        return found

    def put(self, rows: Mapping[bytes, np.ndarray]) -> None:
        with self._opened():
            for key, row in rows.items() if self._cache is not None else ():
                data = row.astype("<f4").tobytes()
                self._cache.set(key, _checksum(key, data) + data)
