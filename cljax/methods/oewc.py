"""Online elastic weight consolidation (Schwarz et al., 2018)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from cljax.core import Batch, Metrics, PyTree, Stage, State
from cljax.data.augment import to_float
from cljax.steps.fisher import fisher_sum
from cljax.models.network import eval_forward
from cljax.objectives import quadratic_penalty
from cljax.steps.setup import Setup
from cljax.steps.supervised import Rule, Supervised, supervised


def oewc(setup: Setup, ewc_lambda: float = 0.7, ewc_decay: float = 1.0) -> Supervised:
    """Adds λ·Σ F·(θ − θ*)² to the loss.

    After a task, θ* ← θ and F ← decay·F + mean_x p(y|x)·(∇ log p(y|x))².
    """
    setup.require_boundaries("oEWC")

    def merge(state: State, newest: PyTree) -> tuple[PyTree, PyTree]:
        return state.params, optax.tree.add_scale(newest, ewc_decay, state.memory["fisher"])

    return supervised(setup, fisher_rule(setup, ewc_lambda, merge))


def fisher_rule(
    setup: Setup, strength: float, merge: Callable[[State, PyTree], tuple[PyTree, PyTree]]
) -> Rule:
    """The penalty strength·Σ F·(θ − θ*)², with `merge(state, the task's Fisher) -> (θ*, F)`."""

    def init_memory(params: PyTree) -> dict[str, PyTree]:
        zeros = optax.tree.zeros_like(params)
        return {"anchor": params, "fisher": zeros, "fisher_sum": zeros, "examples": jnp.int32(0)}

    def penalty(state: State, params: PyTree) -> jax.Array:
        memory = state.memory
        return strength * quadratic_penalty(params, memory["anchor"], memory["fisher"])

    def accumulate(state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        def logits_of(params: PyTree, images: jax.Array) -> jax.Array:
            return eval_forward(setup.network, params, state.batch_stats, images)["class"]

        images = to_float(batch.images)
        squares = fisher_sum(logits_of, state.params, images, batch.labels, batch.mask)
        return state.with_memory(
            fisher_sum=optax.tree.add(state.memory["fisher_sum"], squares),
            examples=state.memory["examples"] + batch.mask.sum(dtype=jnp.int32),
        ), {}

    def consolidate(state: State) -> State:
        newest = optax.tree.scale(1 / state.memory["examples"], state.memory["fisher_sum"])
        anchor, fisher = merge(state, newest)
        return state.with_memory(**init_memory(anchor) | {"fisher": fisher})

    return Rule(
        init_memory=init_memory,
        penalty=penalty,
        closing_stages=(Stage("fisher", 1, accumulate),),
        end_task=consolidate,
    )
