"""The sufficient statistics of a linear head, in NumPy, for any number of rows at once."""

from typing import NamedTuple, Self

import numpy as np

_VALUES_AT_ONCE = 2**22


class Sums(NamedTuple):
    """What `ClassStatistics` holds, on the host. All arrays are float32.

    Attributes:
      counts: [K].
      means: [K, D], and 0 for a class without rows.
      scatter: [D, D], Σ (f − mean of its class)(f − mean of its class)ᵀ.
    """

    counts: np.ndarray
    means: np.ndarray
    scatter: np.ndarray

    @classmethod
    def empty(cls, classes: int, size: int) -> Self:
        shapes = (classes,), (classes, size), (size, size)
        return cls(*(np.zeros(shape, np.float32) for shape in shapes))

    def with_rows(self, features: np.ndarray, labels: np.ndarray) -> Self:
        """Returns the sums with `features` [N, D] of the classes `labels` [N] added."""
        return self._changed(features, np.asarray(labels), 1)

    def without_rows(self, features: np.ndarray, labels: np.ndarray) -> Self:
        """Returns the sums with rows that were added before taken out again."""
        return self._changed(features, np.asarray(labels), -1)

    def relabelled(self, new_labels: np.ndarray, classes: int) -> Self:
        """Returns sums of `classes` classes, in which class k's rows belong to `new_labels[k]`."""
        new_labels = np.asarray(new_labels, int)
        counts = np.bincount(new_labels, self.counts, classes).astype(np.float32)
        shares = self.counts / counts[new_labels].clip(1)
        means = np.zeros((classes, self.means.shape[1]), np.float32)
        np.add.at(means, new_labels, shares[:, None] * self.means)
        is_joined = (shares > 0) & (shares < 1)
        shifts = ((self.means - means[new_labels]) * np.sqrt(self.counts)[:, None])[is_joined]
        return type(self)(counts, means, self.scatter + shifts.T @ shifts)

    def _changed(self, features: np.ndarray, labels: np.ndarray, sign: int) -> Self:
        """Merges a chunk at a time by Chan's rule, so that memory does not grow with the rows."""
        counts, means, scatter = (np.array(array, np.float32) for array in self)
        step = _VALUES_AT_ONCE // means.shape[1]
        for start in range(0, len(labels), step):
            chunk = labels[start : start + step]
            touched, sizes = np.unique(chunk, return_counts=True)
            rows = features[start + np.argsort(chunk, kind="stable")].astype(np.float32)
            groups = np.split(rows, np.cumsum(sizes)[:-1])
            chunk_means = np.array([group.sum(axis=0) / len(group) for group in groups])
            before = counts[touched, None]
            change = (sign * sizes[:, None]).astype(np.float32)
            after, shifts = before + change, chunk_means - means[touched]
            counts[touched] = after[:, 0]
            means[touched] = (means[touched] + change / after.clip(1) * shifts) * (after > 0)
            # Centring on these points folds the term for the shifted means into one product.
            centres = chunk_means - shifts * np.sqrt(before / after.clip(1)) * (after > 0)
            rows -= np.repeat(centres, sizes, axis=0)
            (np.add if sign > 0 else np.subtract)(scatter, rows.T @ rows, out=scatter)
        if counts.max(initial=0) <= 1:
            scatter[:] = 0  # or rounding errors would be all that is left
        return type(self)(counts, means, scatter)
