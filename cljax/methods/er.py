"""Experience replay (Ratcliff, 1990; Riemer et al., 2019)."""

import jax
import jax.numpy as jnp

from cljax.core import PyTree, State
from cljax.memory import Reservoir
from cljax.methods.setup import Setup
from cljax.methods.supervised import Forward, Replay, Rule, Supervised, supervised


def er(setup: Setup, buffer_size: int = 200, replay_batch_size: int = 32) -> Supervised:
    """Trains on one mean loss over the batch and a batch from a reservoir of past images."""

    def init_memory(params: PyTree) -> dict[str, PyTree]:
        row = {"images": jnp.zeros(setup.image_shape, jnp.uint8), "labels": jnp.int32(0)}
        return {"buffer": Reservoir.empty(buffer_size, row)}

    def replay(state: State, key: jax.Array) -> Replay:
        return state.memory["buffer"].sample(replay_batch_size, key)

    def remember(state: State, forward: Forward, gradients: PyTree, key: jax.Array) -> State:
        rows = {"images": forward.batch.images, "labels": forward.batch.labels}
        return state.with_memory(buffer=state.memory["buffer"].add(rows, key, forward.batch.mask))

    return supervised(setup, Rule(init_memory=init_memory, replay=replay, after_step=remember))
