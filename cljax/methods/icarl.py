"""Incremental classifier and representation learning, iCaRL (Rebuffi et al., 2017)."""

import functools
from typing import Annotated

import jax
import jax.numpy as jnp
import optax

from cljax.config.benchmarks import RIVAL_RATES
from cljax.config.declaring import BatchSize, BufferSize, between, declare
from cljax.core import Method, PyTree, State
from cljax.memory import Reservoir
from cljax.memory.herding import UNRANKED, herding_ranks
from cljax.objectives import masked_mean
from cljax.objectives.contrastive import unit_rows
from cljax.steps.features import empty_prototypes, features_of, in_batches, prototype_stage
from cljax.steps.replay import empty_buffer, filling_stage
from cljax.steps.setup import Setup
from cljax.steps.supervised import Forward, Rule, supervised
from cljax.steps.teacher import Teacher, renew_teacher

# Cosines lie close together. This scale changes no prediction, only its confidence.
_SHARPNESS = 20.0


@declare(
    "iCaRL",
    "herded exemplars, distillation and the nearest class mean",
    presets={"sample": {"scenario.kind": "split"}},
    rates=RIVAL_RATES,
)
def icarl(
    setup: Setup,
    buffer_size: BufferSize = 200,
    replay_batch_size: BatchSize = 32,
    candidates: Annotated[int, between(1, 1_000_000)] = 2000,
) -> Method:
    """Binary cross-entropies with distilled targets, herded exemplars, and the nearest class mean.

    An old class's target is the teacher's sigmoid, and a new one's is its label. After a task,
    each class keeps its first buffer_size / classes exemplars. New ones are herded from a uniform
    sample of `candidates` images of the task, or of `buffer_size` if that is more. A class that
    gets no exemplar keeps its last mean, or that of all its images.

    Args:
      candidates: the uniform sample of a task that exemplars are herded from.
    """
    setup.require_new_classes("iCaRL")
    pool_size = max(candidates, buffer_size)

    def init_memory(params: PyTree) -> dict[str, PyTree]:
        return {
            "buffer": empty_buffer(setup, buffer_size, ranks=jnp.int32(0)),
            "candidates": empty_buffer(setup, pool_size, ranks=jnp.int32(0)),
            "teacher": Teacher.empty(setup.network, setup.image_shape, setup.num_classes),
            "prototypes": empty_prototypes(setup),
        }

    def class_loss(state: State, forward: Forward) -> jax.Array:
        teacher = state.memory["teacher"]
        past = jax.nn.sigmoid(teacher.outputs(setup.network, forward.inputs, state=state)["class"])
        is_label = forward.labels[:, None] == jnp.arange(setup.num_classes)
        targets = jnp.where(state.task_classes, is_label, past)
        losses = optax.sigmoid_binary_cross_entropy(forward.outputs["class"], targets)
        return masked_mean((losses * state.seen_classes).sum(axis=1), forward.mask)

    def end_task(state: State) -> State:
        buffer, pool = state.memory["buffer"], state.memory["candidates"]
        rows = jax.tree.map(lambda *parts: jnp.concatenate(parts), buffer.rows, pool.rows)
        labels, real = rows["labels"], jnp.concatenate([buffer.filled, pool.filled])
        features = in_batches(functools.partial(features_of, setup, state), rows["images"])
        features, is_new = unit_rows(features), state.task_classes[labels]
        quota = jnp.maximum(buffer_size // state.seen_classes.sum(), 1)
        herded = herding_ranks(features, labels, real & is_new, setup.num_classes, quota)
        ranks = jnp.where(is_new, herded, jnp.where(real, rows["ranks"], UNRANKED))
        best = jnp.argsort(ranks)[:buffer_size]
        kept = ranks[best] < quota
        exemplars = jax.tree.map(lambda column: column[best], rows | {"ranks": ranks})
        means = empty_prototypes(setup).add(features[best], labels[best], kept)
        return renew_teacher(state).with_memory(
            buffer=Reservoir(exemplars, kept.sum(dtype=jnp.int32)),
            candidates=jax.tree.map(jnp.zeros_like, pool),
            prototypes=means.or_else(state.memory["prototypes"]),
        )

    def predict(state: State, images: jax.Array) -> jax.Array:
        means = unit_rows(state.memory["prototypes"].means)
        return _SHARPNESS * unit_rows(features_of(setup, state, images)) @ means.T

    rule = Rule(
        init_memory=init_memory,
        replay=lambda state, key: state.memory["buffer"].sample(replay_batch_size, key),
        class_loss=class_loss,
        closing_stages=(filling_stage("candidates"), prototype_stage(setup)),
    )
    training = supervised(setup, rule)
    return Method(
        init=training.init, stages=training.stages, predict=predict, end_task=end_task, setup=setup
    )
