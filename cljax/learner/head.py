"""The head of a taught model: a linear classifier, and how familiar an image is to it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cljax.memory.solvers import SOLVERS, Array, centred_means, within_factor
from cljax.memory.sums import Sums


class HeadSettings(NamedTuple):
    heads: Sequence[str]
    ridges: Sequence[float]


@dataclasses.dataclass(frozen=True)
class Head:
    weights: np.ndarray
    biases: np.ndarray
    centre: np.ndarray
    whitening: np.ndarray
    directions: np.ndarray
    held_out: np.ndarray

    def logits(self, features: Array) -> Array:
        return features @ self.weights + self.biases

    def familiarity(self, features: Array) -> Array:
        xp = features.__array_namespace__()
        rows = (features - self.centre) @ self.whitening
        lengths = xp.sqrt(xp.maximum((rows * rows).sum(axis=1), 1e-24))
        best = (rows @ self.directions).max(axis=1) / lengths
        return xp.minimum(xp.maximum((1 + best) / 2, 1e-6), 1)

    def threshold(self, keep: float) -> float | None:
        if not len(self.held_out):
            return None
        return float(np.quantile(self.held_out, 1 - keep, method="lower"))


def fit_head(
    features: np.ndarray,
    labels: np.ndarray,
    classes: int,
    settings: HeadSettings,
    sums: Sums | None = None,
) -> Head:
    sums = (sums or Sums.empty(classes, features.shape[1])).with_rows(features, labels)
    weights, biases = SOLVERS[settings.heads[0]](sums, settings.ridges[len(settings.ridges) // 2])
    _, centre, centred = centred_means(sums)
    whitening = np.linalg.inv(within_factor(sums, 0.1)).T
    means = centred @ whitening
    directions = (means / np.linalg.norm(means, axis=1, keepdims=True).clip(1e-12)).T
    head = Head(10 * weights, 10 * biases, centre, whitening, directions, np.zeros(0, np.float32))
    rows = features[sums.counts[labels] > 1][:2000]
    return dataclasses.replace(head, held_out=head.familiarity(rows))


def label_scores(
    features: np.ndarray, labels: np.ndarray, classes: int, settings: HeadSettings
) -> tuple[np.ndarray, np.ndarray]:
    logits = fit_head(features, labels, classes, settings).logits(features)
    is_own = labels[:, None] == np.arange(classes)
    scores = np.where(is_own, -1e9, logits).max(axis=1) - logits[is_own]
    return scores, logits.argmax(axis=1)
