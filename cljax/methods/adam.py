"""One Adam step on the whole network, for the stages that do not use plain SGD."""

from collections.abc import Callable

import jax
import optax

from cljax.core import Metrics, PyTree, State


def with_adam(state: State, name: str) -> State:
    """Gives the state fresh moments under `name`."""
    return state.with_optimizers(**{name: optax.adam(1.0).init(state.params)})


def adam_step(
    state: State, name: str, rate: float, loss_of: Callable[[PyTree], tuple[jax.Array, PyTree]]
) -> tuple[State, Metrics]:
    """Descends `loss_of(params) -> (loss, batch statistics)` with the moments under `name`."""
    (loss, batch_stats), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.params)
    updates, moments = optax.adam(rate).update(gradients, state.optimizers[name])
    state = state.replace(
        params=optax.apply_updates(state.params, updates), batch_stats=batch_stats
    )
    return state.with_optimizers(**{name: moments}), {"loss": loss}
