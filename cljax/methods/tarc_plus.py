"""TARC+, cljax's own composition: TARC's rotation stage, with two averages at test time."""

from cljax.core import Method
from cljax.errors import UserError
from cljax.methods.averaging import with_turn_average, with_weight_average
from cljax.methods.tarc import tarc


def tarc_plus(
    base: Method,
    beta: float = 1.0,
    gamma: float = 0.9,
    contrastive: str = "none",
    auxiliary: str = "rotation",
    average_turns: bool = True,
    average_weights: bool = True,
    average_power: float = 4.0,
) -> Method:
    """Spends TARC's whole budget on its second stage, and averages over turns and over time.

    Args:
      base: as for `tarc`, as are the next four.
      beta: the weight of the rotation loss. At 0 the turns are only an augmentation.
      gamma: the first stage's share, if `contrastive` asks for one.
      contrastive: the first stage's loss.
      auxiliary: the second stage's.
      average_turns: whether to predict from all four turns of an image.
      average_weights: whether to predict with the average of the weights over all steps.
      average_power: η of `with_weight_average`; a higher one favours recent steps.
    """
    if average_turns and auxiliary != "rotation":
        raise UserError(
            "Averaging over turns needs a network that was trained on turned images. "
            "Set method.auxiliary=rotation, or method.average_turns=False."
        )
    method = tarc(base, beta=beta, gamma=gamma, contrastive=contrastive, auxiliary=auxiliary)
    method = with_weight_average(method, average_power) if average_weights else method
    return with_turn_average(method) if average_turns else method
