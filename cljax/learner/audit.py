"""Ranks a model's training images by how wrong their labels look."""

from typing import NamedTuple

import jax
import numpy as np

from cljax.learner.corrections import Version, ledger_for
from cljax.learner.refitting import summed
from cljax.memory.linear_heads import solve_head
from cljax.steps.closed_form import ClosedForm

_FOLDS = 10


class Suspect(NamedTuple):
    """`score` is log P(best other class) − log P(label): above 0, `suggested` is that class."""

    path: str
    label: str
    suggested: str
    score: float


def audit(version: Version) -> list[Suspect]:
    """Scores each image with a head that was solved without it, by cross-validation."""
    ledger, method = ledger_for("audit", version), version.programs.method
    assert isinstance(method, ClosedForm)
    choice = jax.jit(method.choose)(version.state)
    solve = jax.jit(lambda sums: solve_head(sums.unpacked(), method.heads, *choice[:2]))
    # Each class is dealt out in turn, so every fold leaves it some images.
    order = np.lexsort((ledger.digests.view("S16"), ledger.labels))
    folds, scores, best = np.argsort(order) % _FOLDS, np.zeros(len(ledger)), ledger.labels.copy()
    for fold in np.unique(folds):
        sums = summed(version.state, ledger.select(folds != fold)).memory["statistics"]
        weights, biases, counts = jax.device_get((*solve(sums), sums.counts))
        # The only image of a class cannot be judged, nor any if there is no other class.
        rows = np.flatnonzero(
            (folds == fold) & (counts[ledger.labels] > 0) & ((counts > 0).sum() > 1)
        )
        logits = (ledger.features[rows] @ weights + biases) / float(choice.temperature)
        is_own = ledger.labels[rows, None] == np.arange(len(counts))
        others = np.where(is_own | (counts == 0), -np.inf, logits)
        scores[rows] = others.max(axis=1) - logits[is_own]
        best[rows] = np.where(scores[rows] > 0, others.argmax(axis=1), best[rows])
    names = version.manifest.spec.class_names
    return [
        Suspect(
            ledger.origins[row], names[ledger.labels[row]], names[best[row]], float(scores[row])
        )
        for row in np.argsort(-scores, kind="stable")
    ]
