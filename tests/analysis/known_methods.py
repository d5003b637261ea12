"""Users' methods that learn nothing, so that every analysis of them has a known answer."""

import jax
import jax.numpy as jnp

import cljax
from cljax.core import Method

CONSTANT = (0.05, 0.1, 0.2, 0.65)


def _untrained(init, predict):
    return Method(init=init, stages=lambda task: (), predict=predict)


def constant(setup):
    """Gives the four classes the probabilities `CONSTANT`, whatever the image."""
    return _untrained(
        lambda key: setup.empty_state(),
        lambda state, images: jnp.tile(jnp.log(jnp.array(CONSTANT)) + 3, (len(images), 1)),
    )


def corner(setup):
    """Takes the top left pixel's first channel for the class."""
    return _untrained(
        lambda key: setup.empty_state(),
        lambda state, images: jax.nn.one_hot(images[:, 0, 0, 0], setup.num_classes),
    )


def from_memory(setup):
    """Predicts with a copy of the network that it keeps in its memory."""

    def init(key):
        state = setup.new_state(key)
        return state.with_memory(copy=state.params)

    def predict(state, images):
        return setup.predict(state.replace(params=state.memory["copy"]), images)

    return _untrained(init, predict)


def train(method, source, workdir, **fields):
    """Runs one of the above on two tasks. `fields` are config paths with `__` for the dot."""
    config = cljax.make_config(f"{__file__}:{method}")
    config.update_from_flattened_dict(
        {"data.source": str(source), "scenario.kind": "split", "scenario.num_tasks": 2}
        | {path.replace("__", "."): value for path, value in fields.items()}
    )
    cljax.train(config, workdir)
    return workdir
