"""Folds for cross-validation that keep near copies of an image together, in NumPy."""

from typing import NamedTuple

import numpy as np

from cljax.memory.sums import Sums

_FOLDS = 4
_ROWS_CLUSTERED = 128  # of each class
_ROWS_SCORED, _MOST_SCORES = 4000, 2_000_000  # in all folds together


class Fold(NamedTuple):
    """Held-out `features` [B, D] with their `labels` [B], and the sums of the other folds."""

    features: np.ndarray
    labels: np.ndarray
    rest: Sums


def cluster_folds(
    features: np.ndarray, labels: np.ndarray, classes: int
) -> tuple[Sums, list[Fold]]:
    """Returns the sums of all rows, and up to four folds with one cluster of each class in each.

    Photos are often taken in series, so a random held-out photo has a near copy among the others
    and is easier than a new one. The rows are in random order, and only the first are scored.
    A class whose rows are all the same is never held out.
    """
    numbers = np.full(len(labels), -1)
    ends = np.cumsum(np.bincount(labels))
    for rows in np.split(np.argsort(labels, kind="stable"), ends[:-1]):
        if len(rows) > 1:
            numbers[rows] = _clusters(features, rows)
    empty = Sums.empty(classes, features.shape[1])
    parts = {
        number: empty.with_rows(features, np.where(numbers == number, labels, -1))
        for number in np.unique(numbers)
    }
    scored = np.flatnonzero(numbers >= 0)[: min(_ROWS_SCORED, _MOST_SCORES // classes)]
    folds = []
    for number in np.unique(numbers[scored]):
        rows = scored[numbers[scored] == number]
        rest = Sums.pooled([part for other, part in parts.items() if other != number])
        folds.append(Fold(features[rows].astype(np.float32), labels[rows], rest))
    return Sums.pooled([*parts.values()] or [empty]), folds


def _clusters(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Clusters the first of `rows` by Ward's method, and gives each later row its nearest one's.

    Clusters are numbered by their first rows. If there is only one, all rows get −1.
    """
    from scipy.cluster.hierarchy import fcluster, linkage

    sample = features[rows[:_ROWS_CLUSTERED]].astype(np.float32)
    centre = sample.mean(axis=0)
    sample -= centre
    products = sample @ sample.T
    squares = products.diagonal()
    distances = (squares[:, None] + squares - 2 * products)[~np.tri(len(sample), dtype=bool)]
    distances[distances < 1e-5 * squares.max()] = 0  # equal rows, but for rounding
    tree = linkage(np.sqrt(distances), "ward")
    clusters = fcluster(tree, tree[-_FOLDS, 2] if len(sample) > _FOLDS else 0, "distance")
    _, firsts, clusters = np.unique(clusters, return_index=True, return_inverse=True)
    if len(firsts) == 1:
        return np.full(len(rows), -1)
    nearest = [np.arange(len(sample))]
    for start in range(len(sample), len(rows), 1024):
        later = features[rows[start : start + 1024]].astype(np.float32) - centre
        nearest.append((later @ sample.T - squares / 2).argmax(axis=1))
    return firsts.argsort().argsort()[clusters[np.concatenate(nearest)]]
