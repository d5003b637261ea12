"""What a model keeps of each image that it has learned."""

import dataclasses
import hashlib
import io
import json
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

_COLUMNS = ("digests", "labels", "calls", "origins", "priorities", "features")


def as_digests(digests: Sequence[bytes]) -> np.ndarray:
    return np.array(digests, "V16")


@dataclasses.dataclass(frozen=True)
class Ledger:
    """One row for each of N images. A model that keeps no features leaves three columns blank.

    Attributes:
      digests: [N] of 16 bytes, from `pixel_digests`.
      labels: [N].
      calls: [N], counted from 0.
      origins: [N] of text, each image's absolute path or its place in a file.
      priorities: [N], from `content_priorities`.
      features: float32 [N, D].
      older: uint64, one hash of pixels and class name for each image that version 0.1.0 learned.
      older_labels: by those names, the label that each class has now.
    """

    digests: np.ndarray
    labels: np.ndarray
    calls: np.ndarray
    origins: np.ndarray
    priorities: np.ndarray
    features: np.ndarray
    older: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))
    older_labels: dict[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def bare(cls, digests: Sequence[bytes] = (), labels: Any = (), call: int = 0) -> Self:
        zeros = np.zeros(len(digests), np.int32)
        blank = np.full(len(zeros), "", object), zeros, np.zeros((len(zeros), 0), np.float32)
        return cls(as_digests(digests), np.array(labels, np.int32), zeros + call, *blank)

    def __len__(self) -> int:
        return len(self.labels)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def select(self, rows: np.ndarray) -> Self:
        return self.replace(**{name: getattr(self, name)[rows] for name in _COLUMNS})

    def joined(self, other: Self) -> Self:
        parts = [self, other] if len(self) else [other]
        return self.replace(**{k: np.concatenate([getattr(p, k) for p in parts]) for k in _COLUMNS})

    def relabelled(self, new_labels: np.ndarray) -> Self:
        """Turns each label k into `new_labels[k]`."""
        older = {name: int(new_labels[label]) for name, label in self.older_labels.items()}
        return self.replace(labels=new_labels[self.labels].astype(np.int32), older_labels=older)

    def rows_by_digest(self) -> dict[bytes, list[int]]:
        rows: dict[bytes, list[int]] = {}
        for row, digest in enumerate(self.digests.tolist()):
            rows.setdefault(digest, []).append(row)
        return rows

    def older_labels_of(self, images: np.ndarray) -> list[set[int]]:
        """Returns the labels under which version 0.1.0 learned each image."""
        known, found = set(self.older.tolist()), []
        for image in images:
            pixels, labels = hashlib.sha256(image.tobytes()), set()
            for name, label in self.older_labels.items():
                (both := pixels.copy()).update(os.fsencode(name))
                if int.from_bytes(both.digest()[:8], "little") in known:
                    labels.add(label)
            found.append(labels)
        return found

    def to_bytes(self) -> bytes:
        texts = {"origins": self.origins.tolist(), "older_labels": self.older_labels}
        arrays = {name: value for name, value in vars(self).items() if name not in texts}
        np.savez(file := io.BytesIO(), texts=np.bytes_(json.dumps(texts)), **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        arrays = dict(np.load(io.BytesIO(data)))
        texts = json.loads(arrays.pop("texts").item())
        origins = np.array(texts["origins"], object)
        return cls(**arrays, origins=origins, older_labels=texts["older_labels"])
