"""Chooses a taught model's solver and ridge by cross-validation, and calibrates its scores."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cljax.memory.folds import Fold
from cljax.memory.solvers import SOLVERS, centred_means
from cljax.memory.sums import Sums

# These were chosen on validation data. The scale is 1 / temperature, and has a log-normal prior.
_USUAL_SCALE, _SCALE_DEVIATION = 12.0, 0.5
_SIZE_CORRECTION = 0.35
_LEAST_GAIN = 1.0  # in log-likelihood, so that a few lucky rows do not change the settings


class HeadSettings(NamedTuple):
    """The candidates: names of `SOLVERS`, and ridges. Several names bring `whitened_means` in."""

    heads: Sequence[str]
    ridges: Sequence[float]


class Calibration(NamedTuple):
    """How logits follow from sums.

    Attributes:
      noise: ν, a new image's squared distance from its class's mean, over that mean's from the
        centre of all classes, after whitening.
      margin: m, by how much a new image's own class scores above the mean of the others.
      scale: what the scores are multiplied by.
    """

    solver: str
    ridge: float
    noise: float = 0.0
    margin: float = 0.0
    scale: float = _USUAL_SCALE

    def solve(self, sums: Sums) -> tuple[np.ndarray, np.ndarray]:
        """Returns the weights [D, K] and biases [K] of the logits."""
        weights, biases = _solve(sums, self.solver, self.ridge)
        return self.scale * weights, self.scale * (biases + self.size_correction(sums.counts))

    def size_correction(self, counts: np.ndarray) -> np.ndarray:
        """The mean of n images is noisy, so new ones score lower: by m·ν/n in LDA, else m·ν/(n + ν).

        Adding half of that would be best if the other classes were exact and alike.
        """
        sizes = counts if self.solver == "lda" else counts + self.noise
        return _SIZE_CORRECTION * self.margin * self.noise / sizes


def calibrate(folds: Sequence[Fold], settings: HeadSettings, noise: float) -> Calibration:
    """Searches the settings on the first fold, and fits the margin and the scale on all folds."""
    solvers = ["whitened_means", *settings.heads] if len(settings.heads) > 1 else settings.heads
    ridges = sorted(map(float, settings.ridges))
    best = solvers[0], len(ridges) // 2
    if not folds or len(folds[0].rest.counts) == 1:
        return Calibration(best[0], ridges[best[1]])

    @functools.cache
    def loss(solver: str, index: int) -> float:
        return _fit(Calibration(solver, ridges[index], noise), folds[:1])[1]

    while True:
        solver, index = best
        next_ridges = [(solver, i) for i in (index - 1, index + 1) if 0 <= i < len(ridges)]
        other_solvers = [(other, index) for other in solvers]
        for neighbours in (next_ridges, other_solvers):
            challenger = min([best, *neighbours], key=lambda candidate: loss(*candidate))
            if loss(*challenger) < loss(*best) - _LEAST_GAIN:
                best = challenger
                break
        else:
            return _fit(Calibration(solver, ridges[index], noise), folds)[0]


def _solve(sums: Sums, solver: str, ridge: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns a head that scores a class's mean 1 higher for that class than for the others."""
    if np.allclose(sums.means, sums.means[0], atol=0):
        return np.zeros_like(sums.means.T), np.zeros_like(sums.counts)
    try:
        weights, biases = SOLVERS[solver](sums, ridge)
    except np.linalg.LinAlgError:  # the ridge is too small for float32
        if ridge > 1:
            raise
        return _solve(sums, solver, max(10 * ridge, 1e-6))
    margin = max((centred_means(sums)[2].T * weights).sum() / (len(biases) - 1), 1e-12)
    return weights / margin, biases / margin


def _fit(calibration: Calibration, folds: Sequence[Fold]) -> tuple[Calibration, float]:
    """Returns `calibration` with a margin and a scale, and the loss of the held-out rows."""
    heads = [_solve(fold.rest, calibration.solver, calibration.ridge) for fold in folds]
    parts = [fold.features @ w + b for fold, (w, b) in zip(folds, heads, strict=True)]
    labels = np.concatenate([fold.labels for fold in folds])
    scores, own = np.concatenate(parts), (np.arange(len(labels)), labels)
    classes = scores.shape[1]
    margin = (scores[own].mean() - scores.mean()) * classes / (classes - 1)
    calibration = calibration._replace(margin=float(margin.clip(0, 1)))
    corrections = [calibration.size_correction(fold.rest.counts) for fold in folds]
    scores += np.repeat(corrections, [len(part) for part in parts], axis=0)
    scale, loss = _best_scale(scores, labels)
    return calibration._replace(scale=scale), loss


def _best_scale(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Returns the most probable scale of `scores` [B, K], by bisection, and the loss with it.

    The loss is the cross-entropy, summed over the rows with all classes weighing alike.
    """
    row_weights = 1 / np.bincount(labels)[labels]
    row_weights /= row_weights.mean()
    scores = scores - scores.max(axis=1, keepdims=True)
    own = scores[np.arange(len(labels)), labels]
    low, high = -5.0, 5.0  # of the logarithm of scale / _USUAL_SCALE
    for _ in range(10):
        middle = (low + high) / 2
        scale = _USUAL_SCALE * float(np.exp(middle))
        odds = np.exp(np.maximum(scale * scores, -50))  # subnormal numbers are slow
        totals = odds.sum(axis=1)
        slope = scale * row_weights @ (np.vecdot(odds, scores) / totals - own)
        low, high = (low, middle) if slope + middle / _SCALE_DEVIATION**2 > 0 else (middle, high)
    return scale, float(row_weights @ (np.log(totals) - scale * own))
