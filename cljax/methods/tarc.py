"""Task-agnostic representation consolidation (Bhat, Zonooz and Arani, 2022)."""

import math

import jax
import optax

from cljax.core import Batch, Method, Metrics, PyTree, Stage, State, Step
from cljax.data.augment import contrastive_view, random_turns, to_float
from cljax.errors import UserError
from cljax.methods.setup import Setup
from cljax.methods.supervised import (
    Auxiliary,
    Forward,
    Rule,
    Supervised,
    supervised,
    supervised_step,
    with_replay,
)
from cljax.models.heads import LinearHead, ProjectionHead
from cljax.models.mlp import MLP
from cljax.models.network import train_forward, with_heads
from cljax.objectives import supcon_loss
from cljax.objectives.classification import multi_objective


def tarc(
    base: Method,
    alpha: float = 1.0,
    beta: float = 1.0,
    gamma: float = 0.9,
    contrastive: bool = True,
    rotation: bool = True,
    temperature: float = 0.07,
    contrastive_learning_rate: float = 3e-4,
) -> Method:
    """Splits each task's B epochs into ⌊γB⌋ contrastive ones and the base method's own.

    Args:
      base: a method made by `supervised`, such as ER, oEWC or SI.
      alpha: the weight of the base's class loss in the second stage.
      beta: the weight of the rotation loss in the second stage.
      gamma: the share of the budget that goes to the first stage.
      contrastive: if false there is no first stage, and the second gets the whole budget.
      rotation: if false the second stage turns no image and has no rotation loss.
      temperature: of SupCon.
      contrastive_learning_rate: of Adam, whose state lasts across tasks.
    """
    if not isinstance(base, Supervised):
        raise UserError(
            "TARC wraps methods that are one supervised step, and this base is not. "
            "Set method.base to er, oewc, si, or a method of your own made by supervised()."
        )
    setup, rule = _with_tarc_heads(base.setup), base.rule
    height, width, _ = setup.image_shape
    if rotation and height != width:
        raise UserError(
            f"TARC turns images by 90°, so they must be square, not {width}×{height}. "
            "Set data.image_size."
        )

    def combine(class_loss: jax.Array, forward: Forward, turns: jax.Array) -> jax.Array:
        logits = forward.outputs["rotation"]
        return multi_objective(class_loss, logits, turns, alpha, beta, forward.mask)

    auxiliary = Auxiliary(combine=lambda class_loss, forward, targets: alpha * class_loss)
    if rotation:
        auxiliary = Auxiliary(("rotation",), random_turns, combine)
    first_epochs = _contrastive_epochs(setup, gamma) if contrastive else 0
    second = Stage(
        "supervised",
        setup.epochs - first_epochs,
        supervised_step(setup, rule, auxiliary),
        start=0 if setup.has_boundaries else first_epochs,
    )
    adam = optax.adam(contrastive_learning_rate)
    first = Stage("contrastive", first_epochs, contrastive_step(setup, rule, adam, temperature))
    stages = ((first,) if contrastive else ()) + (second, *rule.closing_stages)

    def init(key: jax.Array) -> State:
        state = supervised(setup, rule).init(key)
        return state.with_optimizers(contrastive=adam.init(state.params)) if contrastive else state

    return Method(
        init=init,
        stages=lambda task: stages,
        predict=base.predict,
        end_task=base.end_task,
        pools_tasks=base.pools_tasks,
    )


def contrastive_step(
    setup: Setup, rule: Rule, optimizer: optax.GradientTransformation, temperature: float
) -> Step:
    """SupCon on two views of the batch and its replay. The base's memory is only read."""

    def step(state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        replay_key, *keys = jax.random.split(key, 5)
        images, labels, mask, _ = with_replay(rule, state, batch, replay_key)
        views = [contrastive_view(to_float(images), view_key) for view_key in keys[:2]]

        def loss_of(params: PyTree) -> tuple[jax.Array, PyTree]:
            batch_stats, embeddings = state.batch_stats, []
            # One pass for each view, so that BatchNorm sees them apart, as in the authors' code.
            for view, dropout_key in zip(views, keys[2:], strict=True):
                outputs, batch_stats = train_forward(
                    setup.network, params, batch_stats, view, mask, dropout_key, ("projection",)
                )
                embeddings.append(outputs["projection"])
            view_a, view_b = embeddings
            loss = supcon_loss(view_a, view_b, labels, temperature=temperature, mask=mask)
            return loss, batch_stats

        (loss, batch_stats), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.params)
        updates, moments = optimizer.update(gradients, state.optimizers["contrastive"])
        params = optax.apply_updates(state.params, updates)
        state = state.replace(params=params, batch_stats=batch_stats)
        return state.with_optimizers(contrastive=moments), {"loss": loss}

    return step


def _with_tarc_heads(setup: Setup) -> Setup:
    widths = (64, 64, 64) if isinstance(setup.network.backbone, MLP) else (1000, 512, 128)
    network = with_heads(setup.network, rotation=LinearHead(4), projection=ProjectionHead(widths))
    return setup.replace(network=network)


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
            "\nChange either, or set method.contrastive=False. train.max_steps shortens a run."
        )
    return epochs
