"""Exemplars that are herded after each task, and the losses and corrections that go with them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from cljax.core import PyTree, State
from cljax.memory import Reservoir
from cljax.memory.herding import UNRANKED, herding_ranks
from cljax.objectives.classification import cross_entropy, masked_mean, restrict
from cljax.objectives.contrastive import unit_rows
from cljax.objectives.distillation import logit_distillation
from cljax.steps.features import in_batches
from cljax.steps.replay import empty_buffer, filling_stage
from cljax.steps.setup import Setup
from cljax.steps.supervised import Rule


def exemplar_rule(
    setup: Setup, buffer_size: int, replay_batch_size: int, candidates: int, **columns: jax.Array
) -> Rule:
    """Replays from `memory["buffer"]`, and samples each task into `memory["candidates"]`.

    The sample is uniform, and has at least `buffer_size` images. `herd` then chooses among them.
    """
    sizes = {"buffer": buffer_size, "candidates": max(candidates, buffer_size)}

    def init_memory(params: PyTree) -> dict[str, PyTree]:
        return {k: empty_buffer(setup, n, ranks=jnp.int32(0), **columns) for k, n in sizes.items()}

    return Rule(
        init_memory=init_memory,
        replay=lambda state, key: state.memory["buffer"].sample(replay_batch_size, key),
        closing_stages=(filling_stage("candidates"),),
    )


def stored_rows(state: State) -> tuple[dict[str, jax.Array], jax.Array]:
    """Returns the exemplars followed by the candidates, and which of them are real."""
    buffer, pool = state.memory["buffer"], state.memory["candidates"]
    rows = jax.tree.map(lambda *parts: jnp.concatenate(parts), buffer.rows, pool.rows)
    return rows, jnp.concatenate([buffer.filled, pool.filled])


def herd(
    state: State, features_of: Callable[[State, jax.Array], jax.Array]
) -> tuple[State, jax.Array]:
    """Leaves each class its first capacity / classes exemplars, and empties the candidates.

    Also returns the features [capacity, D] of the buffer's rows, at length 1.
    """
    (rows, real), capacity = stored_rows(state), state.memory["buffer"].capacity
    labels, classes = rows["labels"], len(state.seen_classes)
    features = unit_rows(in_batches(lambda images: features_of(state, images), rows["images"]))
    is_new = state.task_classes[labels]
    quota = jnp.maximum(capacity // state.seen_classes.sum(), 1)
    herded = herding_ranks(features, labels, real & is_new, classes, quota)
    ranks = jnp.where(is_new, herded, jnp.where(real, rows["ranks"], UNRANKED))
    best = jnp.argsort(ranks)[:capacity]
    exemplars = jax.tree.map(lambda column: column[best], rows | {"ranks": ranks})
    return state.with_memory(
        buffer=Reservoir(exemplars, (ranks[best] < quota).sum(dtype=jnp.int32)),
        candidates=jax.tree.map(jnp.zeros_like, state.memory["candidates"]),
    ), features[best]


def balanced_distillation(
    state: State,
    logits: jax.Array,
    past: jax.Array,
    labels: jax.Array,
    mask: jax.Array,
    temperature: float,
) -> jax.Array:
    """(1 − λ)·CE + λ·(distillation of the teacher's `past`), with λ = old / seen classes."""
    old, seen = state.memory["teacher"].classes, state.seen_classes
    share = (old & ~state.task_classes).sum() / seen.sum()
    drift = logit_distillation(logits, past, old, mask, temperature)
    return (1 - share) * cross_entropy(restrict(logits, seen), labels, mask) + share * drift


def alignment(state: State, kernel: jax.Array) -> jax.Array:
    """Factors [K] for weights [D, K]: mean ‖w_old‖ / mean ‖w_new‖ for a new class, or else 1."""
    norms, new = jnp.linalg.norm(kernel, axis=0), state.task_classes
    old = state.seen_classes & ~new
    ratio = masked_mean(norms, old) / masked_mean(norms, new).clip(1e-12)
    return jnp.where(new & old.any(), ratio, 1)
