"""A frozen copy of the network as it was at the end of the last task."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from cljax.core import PyTree, State
from cljax.models.network import Network, Outputs, eval_forward, init_network


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Teacher:
    """`classes` is bool [classes], those that it has learned: none during the first task."""

    params: PyTree
    batch_stats: PyTree
    classes: jax.Array

    @classmethod
    def empty(cls, network: Network, image_shape: Sequence[int], num_classes: int) -> Self:
        shapes = jax.eval_shape(lambda: init_network(network, jax.random.key(0), image_shape))
        params, batch_stats = jax.tree.map(jnp.zeros_like, shapes)
        return cls(params, batch_stats, jnp.zeros(num_classes, bool))

    @property
    def exists(self) -> jax.Array:
        return self.classes.any()

    def copy_of(self, state: State) -> Self:
        """Takes the state's weights, without the heads that a wrapper may have added."""
        return type(self)(
            {part: state.params[part] for part in self.params},
            {part: state.batch_stats[part] for part in self.batch_stats},
            state.seen_classes,
        )

    def outputs(
        self, network: Network, inputs: jax.Array, heads: Sequence[str] = ("class",)
    ) -> Outputs:
        return eval_forward(network, self.params, self.batch_stats, inputs, heads)


def renew_teacher(state: State) -> State:
    return state.with_memory(teacher=state.memory["teacher"].copy_of(state))
