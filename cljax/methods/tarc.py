"""Task-agnostic representation consolidation (Bhat, Zonooz and Arani, 2022)."""

import math

import jax

from cljax.core import Method, Stage, State
from cljax.errors import UserError, unknown
from cljax.methods.adam import with_adam
from cljax.steps.auxiliaries import with_auxiliary
from cljax.steps.contrastive import contrastive_step, with_projection_head
from cljax.steps.setup import Setup
from cljax.steps.supervised import Supervised, supervised, supervised_step

_CONTRASTS = ("supcon", "simclr")


def tarc(
    base: Method,
    alpha: float = 1.0,
    beta: float = 1.0,
    gamma: float = 0.9,
    contrastive: str = "supcon",
    auxiliary: str = "rotation",
    temperature: float = 0.07,
    contrastive_learning_rate: float = 3e-4,
) -> Method:
    """Splits each task's B epochs into ⌊γB⌋ contrastive ones and the base method's own.

    Args:
      base: a method made by `supervised`, such as ER, oEWC or SI.
      alpha: the weight of the base's class loss in the second stage.
      beta: the weight of the auxiliary loss in the second stage.
      gamma: the share of the budget that goes to the first stage.
      contrastive: the first stage's loss, `supcon` or `simclr`. With `none` there is no first
        stage, and the second gets the whole budget.
      auxiliary: the second stage's further loss: `rotation`, `jigsaw`, `simclr`, `supcon`, `none`.
      temperature: of the contrastive losses.
      contrastive_learning_rate: of Adam, whose state lasts across tasks.
    """
    if not isinstance(base, Supervised):
        raise UserError(
            "TARC wraps methods that are one supervised step with a linear class head, and this "
            "base trains or predicts in its own way.\nSet method.base to er, derpp, er_ace, rrr, "
            "oewc, si, or a method of your own made by supervised()."
        )
    if contrastive not in (*_CONTRASTS, "none"):
        raise unknown("contrastive loss", str(contrastive), (*_CONTRASTS, "none"))
    setup, rule, has_first = base.setup, base.rule, contrastive != "none"
    if has_first or auxiliary in _CONTRASTS:
        setup = with_projection_head(setup)
    setup, objective = with_auxiliary(setup, auxiliary, alpha, beta, temperature)
    first_epochs = _contrastive_epochs(setup, gamma) if has_first else 0
    first = Stage(
        "contrastive",
        first_epochs,
        contrastive_step(
            setup, rule, contrastive_learning_rate, temperature, contrastive == "supcon"
        ),
    )
    second = Stage(
        "supervised",
        setup.epochs - first_epochs,
        supervised_step(setup, rule, objective),
        start=0 if setup.has_boundaries else first_epochs,
    )
    stages = ((first,) if has_first else ()) + (second, *rule.closing_stages)

    def init(key: jax.Array) -> State:
        state = supervised(setup, rule).init(key)
        return with_adam(state, "contrastive") if has_first else state

    return Method(
        init=init,
        stages=lambda task: stages,
        predict=base.predict,
        end_task=base.end_task,
        pools_tasks=base.pools_tasks,
    )


def _contrastive_epochs(setup: Setup, gamma: float) -> float:
    """Returns ⌊γB⌋ or, on a stream, the share γ of the one pass."""
    if not setup.has_boundaries:
        if not 0 < gamma < 1:
            raise UserError("On a stream, method.gamma must lie strictly between 0 and 1.")
        return gamma
    epochs = math.floor(gamma * setup.epochs + 1e-9)  # 0.29 · 100 is just below 29 in floats
    if epochs < 1 or setup.epochs - epochs < 1:
        raise UserError(
            f"method.gamma={gamma:g} splits train.epochs={setup.epochs:g} into {epochs} "
            f"contrastive and {setup.epochs - epochs:g} supervised epochs; each must be at least 1."
            "\nChange either, or set method.contrastive=none. train.max_steps shortens a run."
        )
    return epochs
