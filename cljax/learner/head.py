"""The head of a taught model: a linear classifier, and how familiar an image is to it.

Applying a head needs NumPy alone. Fitting one imports SciPy.
"""

import dataclasses
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np

from cljax.learner.calibration import HeadSettings, calibrate
from cljax.memory.folds import Fold, cluster_folds
from cljax.memory.solvers import Array, centred_means, within_factor
from cljax.memory.sums import Sums

__all__ = ["Head", "HeadSettings", "Sums", "fit_head", "label_scores"]

_WHITENING_RIDGE = 1.0  # chosen on validation data, as was the form of the familiarity
_LEAST_FAMILIARITY = 1e-6  # 0 is for blank and noise images alone
_USUAL_IMAGES, _MOST_ALLOWANCE = 3, 2  # keep a small or a muddled class near the others
_AUDIT_FOLDS, _AUDIT_ROWS_AT_ONCE = 10, 2048


@dataclasses.dataclass(frozen=True)
class Head:
    """Its methods take features [B, D] as NumPy arrays or as JAX tracers.

    Attributes:
      weights: [D, K], with the temperature folded in, as in `biases` [K].
      centre: [D], the mean of the class means.
      whitening: float16 [D, D], for the scatter within classes. All else is float32.
      directions: [D, K], the centred and whitened class means at length 1.
      allowances: [K], the mean cosine of all classes' own images with their direction, over this
        class's. A class whose images vary much so expects less of a new one.
      held_out: the familiarities of held-out images, in rising order.
    """

    weights: np.ndarray
    biases: np.ndarray
    centre: np.ndarray
    whitening: np.ndarray
    directions: np.ndarray
    allowances: np.ndarray
    held_out: np.ndarray

    def logits(self, features: Array) -> Array:
        return features @ self.weights + self.biases

    def familiarity(self, features: Array) -> Array:
        """Returns [B] in [1e-6, 1]: how near each image is to one class, and to no other."""
        rows = _unit_rows((features - self.centre) @ self.whitening.astype(np.float32))
        return _familiarity(rows @ self.directions, self.allowances)

    def threshold(self, keep: float) -> float | None:
        """Returns the familiarity that this share of new images of known classes reach.

        A new image falls below the i-th lowest of n held-out ones with probability i/(n + 1).
        """
        if not len(self.held_out):
            return None
        bounds = np.append(_LEAST_FAMILIARITY / 2, self.held_out)
        return float(np.interp((1 - keep) * len(bounds), np.arange(len(bounds)), bounds))


def fit_head(
    features: np.ndarray,
    labels: np.ndarray,
    classes: int,
    settings: HeadSettings,
    sums: Sums | None = None,
) -> Head:
    """Returns the head of `features` [N, D] and `labels` [N], and of the further rows in `sums`.

    The rows are in the order of a hash of their images, which serves as a random order.
    """
    ranks = _ranks(labels, classes)
    labels = ranks[labels]
    with _one_thread():
        total, folds = cluster_folds(features, labels, classes)
        # `sums` may hold near copies of the held-out rows, so it has no say in the threshold.
        held_out, noise = _held_out_familiarities(folds)
        if sums is not None:
            sums = sums.relabelled(ranks, classes)
            total = Sums.pooled([total, sums])
            folds = [fold._replace(rest=Sums.pooled([fold.rest, sums])) for fold in folds]
        weights, biases = calibrate(folds, settings, noise).solve(total)
        centre, whitening, directions = _whitened_classes(total)
        sums_of_cosines, counts = np.zeros(classes), np.zeros(classes)
        for fold in folds:
            rows = _unit_rows((fold.features - centre) @ whitening)
            cosines = np.vecdot(rows, directions.T[fold.labels])
            sums_of_cosines += np.bincount(fold.labels, cosines, classes)
            counts += np.bincount(fold.labels, minlength=classes)
    usual = max(sums_of_cosines.sum() / max(counts.sum(), 1), 1e-6)
    own = (sums_of_cosines + _USUAL_IMAGES * usual) / (counts + _USUAL_IMAGES)
    return Head(
        weights=weights[:, ranks],
        biases=biases[ranks],
        centre=centre,
        whitening=whitening.astype(np.float16),
        directions=directions[:, ranks],
        allowances=(usual / own.clip(usual / _MOST_ALLOWANCE))[ranks].astype(np.float32),
        held_out=held_out,
    )


def label_scores(
    features: np.ndarray, labels: np.ndarray, classes: int, settings: HeadSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Returns log P(best other class) − log P(label) [N], and the more probable of the two [N].

    Each row is scored by a head that was solved without it. The only image of a class cannot be
    judged, nor any if there is no other class: their score is 0.
    """
    ranks = _ranks(labels, classes)
    labels = ranks[labels]
    scores, others = np.zeros(len(labels)), labels.copy()
    with _one_thread():
        total, folds = cluster_folds(features, labels, classes)
        calibration = calibrate(folds, settings, _held_out_familiarities(folds)[1])
        # Each class is dealt out in turn, so every fold leaves it some images.
        numbers = np.argsort(labels, kind="stable").argsort() % _AUDIT_FOLDS
        can_be_judged = (total.counts[labels] > 1) & (classes > 1)
        for number in np.unique(numbers[can_be_judged]):
            is_held_out = can_be_judged & (numbers == number)
            rest = total.without_rows(features, np.where(is_held_out, labels, -1))
            weights, biases = calibration.solve(rest)
            chunks = 1 + is_held_out.sum() // _AUDIT_ROWS_AT_ONCE
            for rows in np.array_split(np.flatnonzero(is_held_out), chunks):
                logits, own = features[rows] @ weights + biases, (range(len(rows)), labels[rows])
                logits -= logits[own][:, None]
                logits[own] = -np.inf
                scores[rows], others[rows] = logits.max(axis=1), logits.argmax(axis=1)
    return scores, ranks.argsort()[np.where(scores > 0, others, labels)]


def _ranks(labels: np.ndarray, classes: int) -> np.ndarray:
    """Numbers the classes by their first rows, so that not even rounding depends on their names."""
    firsts = np.full(classes, len(labels))
    np.minimum.at(firsts, labels, np.arange(len(labels)))
    return firsts.argsort(kind="stable").argsort()


def _one_thread() -> AbstractContextManager:
    """NumPy and SciPy each bring an OpenBLAS, and the idle threads of one slow the other down."""
    import scipy.linalg  # noqa: F401 (only a loaded library can be limited)
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, "blas")


def _unit_rows(rows: Array) -> Array:
    xp = rows.__array_namespace__()
    return rows / xp.sqrt(xp.maximum((rows * rows).sum(axis=1, keepdims=True), 1e-24))


def _familiarity(cosines: Array, allowances: Array) -> Array:
    """a₁·(2·cos₁ − cos₂)/3, for the two highest of each row's `cosines` [B, K]."""
    xp = cosines.__array_namespace__()
    best = cosines.max(axis=1)
    is_other = cosines < best[:, None]
    second = xp.where(is_other, cosines, -1).max(axis=1)
    allowance = xp.where(is_other, 0, allowances).max(axis=1)
    return xp.minimum(xp.maximum(allowance * (2 * best - second) / 3, _LEAST_FAMILIARITY), 1)


def _whitened_classes(sums: Sums) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the `centre`, `whitening` and `directions` of a `Head`."""
    from scipy.linalg.lapack import strtri

    present, centre, centred = centred_means(sums)
    if present.sum() == 1:  # a single class would lie at the centre, and have no direction
        centre, centred = np.zeros_like(centre), sums.means
    whitening = strtri(within_factor(sums, _WHITENING_RIDGE), lower=True, overwrite_c=True)[0].T
    return centre, whitening, _unit_rows(centred @ whitening).T


def _held_out_familiarities(folds: Sequence[Fold]) -> tuple[np.ndarray, float]:
    """Returns the sorted familiarities of the held-out rows, and the noise ν of `Calibration`.

    An image's cosine c with the mean of n others of its class has 1/c² = (1 + ν)(1 + ν/n).
    """
    if not folds:
        return np.zeros(0, np.float32), 0.0
    familiarities, own, inverse_sizes = [], [], []
    for features, labels, rest in folds:
        centre, whitening, directions = _whitened_classes(rest)
        cosines = _unit_rows((features - centre) @ whitening) @ directions
        familiarities.append(_familiarity(cosines, np.float32(1)))
        own.append(cosines[np.arange(len(labels)), labels])
        inverse_sizes.append(1 / rest.counts[labels])
    cosine, inverse = np.concatenate(own).mean().clip(0.1, 1), np.concatenate(inverse_sizes).mean()
    noise = np.roots([inverse, 1 + inverse, 1 - 1 / cosine**2]).real.max()
    return np.sort(np.concatenate(familiarities)), float(noise)
