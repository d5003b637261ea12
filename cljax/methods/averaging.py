"""Two wrappers that average any method's predictions: over its weights' past, and over turns."""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp

from cljax.core import Batch, Method, Metrics, PyTree, State, Step
from cljax.errors import UserError
from cljax.models.network import merged
from cljax.steps.composition import with_steps
from cljax.steps.teacher import moving_average

AnyMethod = TypeVar("AnyMethod", bound=Method)


def with_weight_average(method: AnyMethod, power: float = 4.0) -> AnyMethod:
    """Predicts with an average of the weights after all steps so far. Training does not change.

    Step t enters with the share (η + 1)/(t + η), for η the `power` (Shamir and Zhang, 2013). Its
    final weight is then about proportional to t^η, so the average needs no time scale.
    """

    def weights_of(state: State) -> dict[str, PyTree]:
        params = method.setup.trained(state.params) if method.setup else state.params
        return {"params": params, "batch_stats": state.batch_stats}

    def restart(state: State) -> State:
        return state.with_memory(average=weights_of(state), averaged_steps=jnp.int32(0))

    def init(key: jax.Array) -> State:
        if "average" in (state := method.init(key)).memory:
            raise UserError("This method already averages its weights. Drop one of the averages.")
        return restart(state)

    def averaging(inner: Step) -> Step:
        def step(state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
            state, metrics = inner(state, batch, key)
            count = state.memory["averaged_steps"] + 1
            share = (power + 1) / (count + power)
            average = moving_average(state.memory["average"], weights_of(state), share)
            return state.with_memory(average=average, averaged_steps=count), metrics

        return step

    @functools.wraps(method.predict)
    def predict(state: State, images: jax.Array, **task: jax.Array) -> jax.Array:
        return method.predict(averaged(state), images, **task)

    grow = method.grow
    return method.replace(
        init=init,
        stages=with_steps(method, averaging),
        predict=predict,
        grow=grow and (lambda state, task, key: restart(grow(state, task, key))),
    )


def averaged(state: State) -> State:
    """Returns the state with the weights that predict: their average, if it keeps one."""
    if "averaged_steps" not in state.memory:
        return state
    average = state.memory["average"]
    params = merged(state.params, average["params"])
    return state.replace(params=params, batch_stats=average["batch_stats"])


def with_turn_average(method: AnyMethod) -> AnyMethod:
    """Predicts the mean log-probability over an image's four turns, for a method trained on all."""

    @functools.wraps(method.predict)
    def predict(state: State, images: jax.Array, **task: jax.Array) -> jax.Array:
        turned = (jnp.rot90(images, turns, axes=(1, 2)) for turns in range(4))
        logits = [method.predict(state, each, **task) for each in turned]
        return jax.nn.log_softmax(jnp.stack(logits)).mean(axis=0)

    return method.replace(predict=predict)
