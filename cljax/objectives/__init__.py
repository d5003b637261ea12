"""Pure losses and penalties."""

from cljax.objectives.classification import cross_entropy, masked_mean, rotation_loss
from cljax.objectives.contrastive import supcon_loss
from cljax.objectives.penalties import quadratic_penalty
from cljax.objectives.pretext import (
    multi_head_loss,
    norm_penalty,
    squared_penalty,
    stochastic_labels,
)

__all__ = [
    "cross_entropy",
    "masked_mean",
    "multi_head_loss",
    "norm_penalty",
    "quadratic_penalty",
    "rotation_loss",
    "squared_penalty",
    "stochastic_labels",
    "supcon_loss",
]
