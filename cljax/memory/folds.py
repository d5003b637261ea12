"""Folds for cross-validation that keep near copies of an image together, in NumPy."""

from typing import NamedTuple

import numpy as np

from cljax.memory.sums import Sums

_FOLDS = 4
_ROWS_CLUSTERED, _MOST_CLUSTERS = 128, 64  # of each class
# A large class gets more clusters than folds, or whole kinds of its images would be held out.
# Clusters stay together if they are nearer than this share of the class's usual distance.
_CLUSTER_SIZE, _NEAR = 8, 0.5
_ROWS_SCORED, _MOST_SCORES = 4000, 2_000_000  # in all folds together


class Fold(NamedTuple):
    """Held-out `features` [B, D] with their `labels` [B], and the sums of the other folds."""

    features: np.ndarray
    labels: np.ndarray
    rest: Sums


def cluster_folds(
    features: np.ndarray, labels: np.ndarray, classes: int
) -> tuple[Sums, list[Fold]]:
    """Returns the sums of all rows, and up to four folds to which clusters of each class are dealt.

    Photos are often taken in series, so a random held-out photo has a near copy among the others
    and is easier than a new one. The rows are in random order, and only the first are scored.
    A class whose rows are all the same is never held out.
    """
    numbers = np.full(len(labels), -1)
    ends = np.cumsum(np.bincount(labels))
    for rows in np.split(np.argsort(labels, kind="stable"), ends[:-1]):
        if len(rows) > 1:
            numbers[rows] = _fold_numbers(features, rows)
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


def _fold_numbers(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns the fold of each of a class's `rows`, or −1 for all if they form a single cluster.

    The first rows are clustered by Ward's method, and each later row joins the nearest of them.
    Clusters are dealt out in the order of their first rows.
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
    wanted = min(len(rows) // _CLUSTER_SIZE, _MOST_CLUSTERS)
    height = max(_height(tree, wanted), _NEAR * np.sqrt(distances.mean()))
    clusters = fcluster(tree, min(height, _height(tree, _FOLDS)), "distance")
    _, firsts, clusters = np.unique(clusters, return_index=True, return_inverse=True)
    if len(firsts) == 1:
        return np.full(len(rows), -1)
    nearest = [np.arange(len(sample))]
    for start in range(len(sample), len(rows), 1024):
        later = features[rows[start : start + 1024]].astype(np.float32) - centre
        nearest.append((later @ sample.T - squares / 2).argmax(axis=1))
    return firsts.argsort().argsort()[clusters[np.concatenate(nearest)]] % _FOLDS


def _height(tree: np.ndarray, clusters: int) -> float:
    """Returns the least height at which a linkage `tree` has no more than this many clusters."""
    return 0 if clusters > len(tree) else tree[-max(clusters, 1), 2]
