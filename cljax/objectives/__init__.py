"""Pure losses and penalties."""

from cljax.objectives.classification import cross_entropy, masked_mean, rotation_loss
from cljax.objectives.contrastive import supcon_loss
from cljax.objectives.penalties import quadratic_penalty

__all__ = ["cross_entropy", "masked_mean", "quadratic_penalty", "rotation_loss", "supcon_loss"]
