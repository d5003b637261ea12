"""The result of an evaluation: accuracies, their interval, and the calibration."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_BINS = 15
_Z = 1.96  # for an interval of 95%


@dataclasses.dataclass(frozen=True)
class Score:
    """`accuracy` is in percent, and None without images."""

    images: int
    accuracy: float | None

    @classmethod
    def of(cls, is_right: np.ndarray) -> "Score":
        return cls(len(is_right), float(100 * is_right.mean()) if len(is_right) else None)


@dataclasses.dataclass(frozen=True)
class Unknown:
    """The percentages of images of known and of other classes that `--unknown` gives a label."""

    threshold: float
    known_kept: float | None
    others_kept: float | None


class Mistake(NamedTuple):
    """`thumbnail` is a JPEG of what the model saw."""

    path: str
    label: str
    predicted: str
    confidence: float
    thumbnail: bytes


class Effect(NamedTuple):
    """What a learn call did to the `images` of the classes that were known before it.

    Attributes:
      before: their accuracy with the earlier calls' images alone, if the model can tell.
      after: with this call's too.
      taken: how many of them are now taken for a class that this call brought.
    """

    call: int
    images: int
    before: float | None
    after: float | None
    taken: int


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Scores, in percent, on the images that are new to the model and of a class that it knows.

    Attributes:
      interval: Wilson's 95% interval for the accuracy, if the images are independent.
      confidence: the mean confidence, which for a calibrated model is near the accuracy.
      calibration_error: the mean gap between the two, over 15 bins of confidence.
      by_call: for each learn call, the score on the classes that it brought images of.
      confusion: [K, K] counts, with true classes as rows, in the order of `by_class`.
      unknown_classes: those that the model has not learned. They have `unknown_images`.
      unknown: what `--unknown` keeps, if the model has a threshold.
      learned: the score on the images that the model has learned, which are set apart.
      is_on_learned: whether there were no others, so that all figures are of those.
      scored: which images were scored: a folder, a file or a part of one.
      mistakes: the most confident first.
      effects: of each learn call but the first.
    """

    images: int
    accuracy: float
    interval: tuple[float, float]
    confidence: float
    calibration_error: float
    by_class: dict[str, Score]
    by_call: list[Score]
    confusion: np.ndarray
    unknown_classes: list[str] = dataclasses.field(default_factory=list)
    unknown_images: int = 0
    unknown: Unknown | None = None
    learned: Score = Score(0, None)
    is_on_learned: bool = False
    scored: str = ""
    mistakes: Sequence[Mistake] = dataclasses.field(default=(), repr=False)
    effects: Sequence[Effect] = ()

    def confused_pairs(self, most: int = 10) -> list[tuple[str, str, int]]:
        """Returns the true class, the predicted one and the count, the most frequent first."""
        names, wrong = list(self.by_class), np.argwhere(self.confusion)
        pairs = [(names[a], names[b], int(self.confusion[a, b])) for a, b in wrong if a != b]
        return sorted(pairs, key=lambda pair: -pair[2])[:most]


def evaluate_predictions(
    truth: np.ndarray,
    predicted: np.ndarray,
    confidences: np.ndarray,
    class_names: Sequence[str],
    classes_by_call: Sequence[Sequence[str]],
) -> Evaluation:
    confusion = np.zeros((len(class_names),) * 2, int)
    np.add.at(confusion, (truth, predicted), 1)
    labels = {name: label for label, name in enumerate(class_names)}

    def score(names: Sequence[str]) -> Score:
        rows = [labels[name] for name in names]
        images = int(confusion[rows].sum())
        return Score(images, float(100 * confusion[rows, rows].sum() / images) if images else None)

    count, is_right = len(truth), truth == predicted
    right = int(is_right.sum())
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    radius = _Z * (right * (count - right) / count + _Z**2 / 4) ** 0.5 / (count + _Z**2)
    gaps = np.bincount(
        (_BINS * confidences).astype(int).clip(max=_BINS - 1), is_right - confidences
    )
    return Evaluation(
        count,
        100 * right / count,
        (100 * max(centre - radius, 0), 100 * min(centre + radius, 1)),
        float(100 * confidences.mean()),
        float(100 * np.abs(gaps).sum() / count),
        {name: score([name]) for name in class_names},
        [score(names) for names in classes_by_call],
        confusion,
    )
