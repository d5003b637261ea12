"""Accuracy by class and by learn call, from one confusion matrix."""

import dataclasses
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Score:
    """`accuracy` is in percent, and None without images."""

    images: int
    accuracy: float | None


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Images of `unknown_classes`, which the model has not learned, are in no figure.

    Attributes:
      by_call: for each learn call, the score on the classes that it brought images of.
      confusion: [K, K] counts, with true classes as rows, in the order of `by_class`.
      scored: which images were scored: a folder, a file or a part of one.
    """

    images: int
    accuracy: float
    by_class: dict[str, Score]
    by_call: list[Score]
    confusion: np.ndarray
    unknown_classes: list[str]
    scored: str = ""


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
