"""Synaptic intelligence (Zenke et al., 2017)."""

import jax
import jax.numpy as jnp
import optax

from cljax.core import PyTree, State
from cljax.objectives import quadratic_penalty
from cljax.steps.setup import Setup
from cljax.steps.supervised import Forward, Rule, Supervised, supervised


def si(setup: Setup, si_c: float = 1.0, si_xi: float = 1.0) -> Supervised:
    """Adds c·Σ Ω·(θ − θ*)² to the loss, and clips each gradient g to ±1.

    Every step adds rate·g² to ω. After a task, Ω += ω / ((θ − θ*)² + ξ), ω ← 0 and θ* ← θ.
    """
    setup.require_boundaries("SI")

    def init_memory(params: PyTree) -> dict[str, PyTree]:
        zeros = optax.tree.zeros_like(params)
        return {"anchor": params, "importance": zeros, "path_integral": zeros}

    def penalty(state: State, params: PyTree) -> jax.Array:
        return si_c * quadratic_penalty(params, state.memory["anchor"], state.memory["importance"])

    def clip(state: State, gradients: PyTree, key: jax.Array) -> PyTree:
        return jax.tree.map(lambda gradient: jnp.clip(gradient, -1, 1), gradients)

    def integrate(state: State, forward: Forward, gradients: PyTree, key: jax.Array) -> State:
        squares = jax.tree.map(jnp.square, gradients)
        total = optax.tree.add_scale(state.memory["path_integral"], setup.learning_rate, squares)
        return state.with_memory(path_integral=total)

    def consolidate(state: State) -> State:
        memory = state.memory
        importance = jax.tree.map(
            lambda old, path, now, anchor: old + path / ((now - anchor) ** 2 + si_xi),
            memory["importance"],
            memory["path_integral"],
            state.params,
            memory["anchor"],
        )
        return state.with_memory(**init_memory(state.params) | {"importance": importance})

    rule = Rule(
        init_memory=init_memory,
        penalty=penalty,
        adjust_gradients=clip,
        after_step=integrate,
        end_task=consolidate,
    )
    return supervised(setup, rule)
