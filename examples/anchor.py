"""A method of your own: keep the weights near those that the previous task ended with.

cljax train --config examples/anchor.py
cljax train --config tarc --config.method.base=examples/anchor.py:anchor
"""

import jax.numpy as jnp
import optax

import cljax
from cljax.methods import Rule, supervised


def anchor(setup, strength=0.01):
    """Adds strength·‖θ − θ*‖² to the loss, from the second task on."""
    setup.require_boundaries("anchor")

    def penalty(state, params):
        difference = optax.tree.sub(params, state.memory["anchor"])
        return jnp.where(state.task > 0, strength * optax.tree.norm(difference, squared=True), 0)

    rule = Rule(
        init_memory=lambda params: {"anchor": params},
        penalty=penalty,
        end_task=lambda state: state.with_memory(anchor=state.params),
    )
    return supervised(setup, rule)


def get_config(benchmark=""):
    return cljax.make_config(anchor, benchmark)
