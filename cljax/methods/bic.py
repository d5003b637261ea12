"""Bias correction, BiC (Wu et al., 2019)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cljax.config.benchmarks import RIVAL_RATES, WITH_EXEMPLARS
from cljax.config.parameters import BatchSize, BufferSize, Candidates, Positive
from cljax.config.registry import register
from cljax.core import Method, PyTree, Stage, State
from cljax.memory import Reservoir
from cljax.objectives.classification import restrict
from cljax.steps.exemplars import balanced_distillation, exemplar_rule, herd, stored_rows
from cljax.steps.features import in_batches
from cljax.steps.replay import filling_stage
from cljax.steps.setup import Setup
from cljax.steps.supervised import Forward, supervised
from cljax.steps.teacher import Teacher, renew_teacher

_EVERY = 10  # every tenth exemplar is held out
_STEPS, _RATE = 500, 0.05


def fit_correction(
    logits: jax.Array, labels: jax.Array, mask: jax.Array, new: jax.Array, seen: jax.Array
) -> jax.Array:
    """Returns the a and b that minimise the cross-entropy when `new` logits become a·logit + b.

    `logits` is [N, K], and `mask` [N] selects its rows. Every class has the same total weight.
    """
    shares = mask / jnp.zeros(len(new)).at[labels].add(mask).clip(1)[labels]
    adam = optax.adam(optax.cosine_decay_schedule(_RATE, _STEPS))

    def loss_of(pair: jax.Array) -> jax.Array:
        corrected = restrict(jnp.where(new, pair[0] * logits + pair[1], logits), seen)
        losses = optax.softmax_cross_entropy_with_integer_labels(corrected, labels)
        return jnp.where(mask, shares * losses, 0).sum()

    def step(index: int, carry: Any) -> Any:
        updates, moments = adam.update(jax.grad(loss_of)(carry[0]), carry[1])
        return carry[0] + updates, moments

    start = jnp.array([1.0, 0.0])
    return jax.lax.fori_loop(0, _STEPS, step, (start, adam.init(start)))[0]


def _is_held(ranks: jax.Array) -> jax.Array:
    """Marks the held-out exemplars. A class's first one is never held out, so it can train."""
    return ranks % _EVERY == 1


def _is_scored(buffer: Reservoir, classes: int) -> jax.Array:
    """Marks the exemplars that fit the correction: the held-out ones, and a class's only one."""
    labels = buffer.rows["labels"]
    counts = jnp.zeros(classes).at[labels].add(buffer.filled)
    return buffer.filled & (_is_held(buffer.rows["ranks"]) | (counts[labels] == 1))


@register(
    "BiC",
    "exemplars and distillation, then two numbers that correct the new classes' logits",
    presets=WITH_EXEMPLARS,
    benchmark="split_sample",
    rates=RIVAL_RATES,
)
def bic(
    setup: Setup,
    buffer_size: BufferSize = 200,
    replay_batch_size: BatchSize = 32,
    candidates: Candidates = 2000,
    temperature: Positive = 2.0,
    correct: bool = True,
) -> Method:
    """Trains on exemplars with distillation, then corrects the logits' bias towards new classes.

        L = (1 − λ)·CE + λ·distillation,    λ = old classes / seen classes

    Both terms cover the batch and replayed exemplars, which are chosen by herding. Every tenth
    exemplar of a class is held out of training, and so are as many images of each new class. After
    a task, two numbers a and b are fitted on them, and that task's logits become a·logit + b. A
    class with a single exemplar both trains on it and fits the two numbers on it.

    Args:
      temperature: the softmax temperature of the distillation.
      correct: whether to fit the correction. Without it a = 1 and b = 0, which serves as a control.
    """
    setup.require_new_classes("BiC")
    classes = setup.num_classes
    rule = exemplar_rule(setup, buffer_size, replay_batch_size, candidates, ids=jnp.int32(0))

    def init_memory(params: PyTree) -> dict[str, PyTree]:
        memory = rule.init_memory(params)
        return memory | {
            "teacher": Teacher.empty(setup.network, setup.image_shape, classes),
            "held_out": memory["candidates"].filled,
            "corrections": jnp.zeros((2, classes)),  # a − 1 and b, so that zeros change nothing
        }

    def corrected(state: State, logits: jax.Array) -> jax.Array:
        slopes, offsets = state.memory["corrections"]
        return (1 + slopes) * logits + offsets

    def predict(state: State, images: jax.Array, features: jax.Array | None = None) -> jax.Array:
        return corrected(state, setup.predict(state, images, features))

    def hold_out(state: State, key: jax.Array) -> State:
        buffer, pool = state.memory["buffer"], state.memory["candidates"]
        held = _is_scored(buffer, classes).sum()
        each = jnp.ceil(held / state.memory["teacher"].classes.sum().clip(1))
        members = (pool.rows["labels"][:, None] == jnp.arange(classes)) & pool.filled[:, None]
        is_early = members.cumsum(axis=0) <= jnp.minimum(each, members.sum(axis=0) // 2)
        return state.with_memory(held_out=(members & is_early).any(axis=1))

    def class_loss(state: State, forward: Forward) -> jax.Array:
        memory = state.memory
        is_stored = forward.batch.ids[:, None] == memory["candidates"].rows["ids"]
        held = (is_stored & memory["held_out"]).any(axis=1), _is_held(forward.replayed["ranks"])
        past = memory["teacher"].outputs(setup.network, forward.inputs, state=state)["class"]
        logits, past = (corrected(state, each) for each in (forward.outputs["class"], past))
        mask = forward.mask & ~jnp.concatenate(held)
        return balanced_distillation(state, logits, past, forward.labels, mask, temperature)

    def with_correction(state: State) -> State:
        (rows, real), new = stored_rows(state), state.task_classes
        state = state.with_memory(corrections=state.memory["corrections"] * ~new)
        held = jnp.concatenate(
            [_is_scored(state.memory["buffer"], classes), state.memory["held_out"]]
        )
        logits = in_batches(functools.partial(predict, state), rows["images"])
        pair = fit_correction(logits, rows["labels"], held & real, new, state.seen_classes)
        own = (pair - jnp.array([1, 0]))[:, None] * new
        return state.with_memory(corrections=state.memory["corrections"] + own)

    def end_task(state: State) -> State:
        state = with_correction(state) if correct else state
        return renew_teacher(herd(state, setup.embed)[0])

    training = supervised(
        setup, rule.replace(init_memory=init_memory, class_loss=class_loss, closing_stages=())
    )
    sampling = filling_stage("candidates", lambda state, batch: {"ids": batch.ids})

    def stages(task: int) -> tuple[Stage, ...]:
        return sampling.replace(end=hold_out), *training.stages(task)

    return Method(
        init=training.init,
        stages=stages,
        predict=predict,
        end_task=end_task,
        setup=setup,
        predicts_from_memory=True,
    )
