"""The rule of the OWM and S²C²IL authors' code: a task ends with its best epoch on the test data.

The test accuracy of such a run is no estimate of its accuracy on new data. The rule is here only to
repeat published figures.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from cljax.core import Method, PyTree, State


def with_best_test_epoch(method: Method, stage_name: str, entries: Sequence[str] = ()) -> Method:
    """Makes the stage `stage_name` end with the weights of its first best epoch on the test data.

    The `entries` of the memory go back with the weights. The rest of the state does not.
    """

    def snapshot(state: State, accuracy: jax.Array) -> dict[str, PyTree]:
        return {
            "accuracy": accuracy,
            "params": state.params,
            "batch_stats": state.batch_stats,
            "memory": {name: state.memory[name] for name in entries},
        }

    def forget_best(state: State) -> State:
        return state.with_memory(best_epoch=snapshot(state, jnp.float32(-1)))

    def keep_if_best(state: State, accuracy: jax.Array) -> State:
        best = state.memory["best_epoch"]
        best = optax.tree.where(accuracy > best["accuracy"], snapshot(state, accuracy), best)
        return state.with_memory(best_epoch=best)

    def go_back(state: State, key: jax.Array) -> State:
        best = state.memory["best_epoch"]
        state = state.replace(params=best["params"], batch_stats=best["batch_stats"])
        return forget_best(state.with_memory(**best["memory"]))

    return method.replace(
        init=lambda key: forget_best(method.init(key)),
        stages=lambda task: [
            stage.replace(after_test=keep_if_best, end=go_back)
            if stage.name == stage_name
            else stage
            for stage in method.stages(task)
        ],
    )
