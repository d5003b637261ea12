"""Accuracy by class and by learn call, from one confusion matrix."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


@dataclasses.dataclass(frozen=True)
class Score:
    """`accuracy` is in percent, and None without images."""

    images: int
    accuracy: float | None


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
    """Images of `unknown_classes`, which the model has not learned, are in no figure.

    Attributes:
      by_call: for each learn call, the score on the classes that it brought images of.
      confusion: [K, K] counts, with true classes as rows, in the order of `by_class`.
      scored: which images were scored: a folder, a file or a part of one.
      mistakes: the most confident first.
      effects: of each learn call but the first.
    """

    images: int
    accuracy: float
    by_class: dict[str, Score]
    by_call: list[Score]
    confusion: np.ndarray
    unknown_classes: list[str]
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
    class_names: Sequence[str],
    classes_by_call: Sequence[Sequence[str]],
    unknown_classes: Sequence[str] = (),
    scored: str = "",
) -> Evaluation:
    confusion = np.zeros((len(class_names),) * 2, int)
    np.add.at(confusion, (truth, predicted), 1)
    labels = {name: label for label, name in enumerate(class_names)}

    def score(names: Sequence[str]) -> Score:
        rows = [labels[name] for name in names]
        images = int(confusion[rows].sum())
        return Score(images, float(100 * confusion[rows, rows].sum() / images) if images else None)

    return Evaluation(
        len(truth),
        float(100 * np.mean(truth == predicted)),
        {name: score([name]) for name in class_names},
        [score(names) for names in classes_by_call],
        confusion,
        list(unknown_classes),
        scored,
    )
