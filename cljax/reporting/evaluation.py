"""The page of `cljax evaluate`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import cljax
from cljax.reporting.rendering import render
from cljax.reporting.tables import some_of

# These keep the page to a few megabytes.
_MOST_PAIRS, _THUMBNAILS_OF_A_PAIR, _MOST_CLASSES_IN_MATRIX = 60, 8, 150


def evaluation_page(name: str, result: Any, classes_by_call: Sequence[Sequence[str]]) -> str:
    """`result` is what `Model.evaluate` returns."""
    names, confusion = list(result.by_class), result.confusion
    mistakes: dict[tuple[str, str], list[Any]] = {}
    for mistake in result.mistakes:
        mistakes.setdefault((mistake.label, mistake.predicted), []).append(mistake)
    pairs = [
        (label, predicted, count, mistakes[label, predicted][:_THUMBNAILS_OF_A_PAIR])
        for label, predicted, count in result.confused_pairs(_MOST_PAIRS)
    ]
    errors = confusion.sum(axis=0) + confusion.sum(axis=1) - 2 * confusion.diagonal()
    shown = np.sort(np.argsort(-errors, kind="stable")[:_MOST_CLASSES_IN_MATRIX]).tolist()
    scored = [item for item in result.by_class.items() if item[1].images]
    effects = [None, *result.effects]
    context = {
        "name": name,
        "version": cljax.__version__,
        "result": result,
        "calls": list(zip(map(some_of, classes_by_call), result.by_call, effects, strict=True)),
        "classes": sorted(scored, key=lambda item: item[1].accuracy),
        "pairs": pairs,
        "num_pairs": len(mistakes),
        "names": names,
        "shown": shown,
        "left_out": some_of(result.unknown_classes, 20),
    }
    return render("evaluation.html", context)
