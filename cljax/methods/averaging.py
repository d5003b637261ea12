"""Two wrappers that average any method's predictions: over its weights' past, and over turns."""

import jax
import jax.numpy as jnp
import optax

from cljax.core import Batch, Method, Metrics, Stage, State


def with_weight_average(method: Method, power: float) -> Method:
    """Predicts with an average of the weights after all steps so far. Training does not change.

    Step t enters with the share (η + 1)/(t + η), for η the `power` (Shamir and Zhang, 2013). Its
    final weight is then about proportional to t^η, so the average needs no time scale.
    """

    def init(key: jax.Array) -> State:
        state = method.init(key)
        weights = {"params": state.params, "batch_stats": state.batch_stats}
        return state.with_memory(average=weights, averaged_steps=jnp.int32(0))

    def averaging(stage: Stage) -> Stage:
        def step(state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
            state, metrics = stage.step(state, batch, key)
            count = state.memory["averaged_steps"] + 1
            weights = {"params": state.params, "batch_stats": state.batch_stats}
            share = (power + 1) / (count + power)
            average = optax.incremental_update(weights, state.memory["average"], share)
            return state.with_memory(average=average, averaged_steps=count), metrics

        return stage.replace(step=step)

    return Method(
        init=init,
        stages=lambda task: [averaging(stage) for stage in method.stages(task)],
        predict=lambda state, images: method.predict(
            state.replace(**state.memory["average"]), images
        ),
        end_task=method.end_task,
        pools_tasks=method.pools_tasks,
    )


def with_turn_average(method: Method) -> Method:
    """Predicts the mean log-probability over an image's four turns, for a method trained on all."""

    def predict(state: State, images: jax.Array) -> jax.Array:
        turned = (jnp.rot90(images, turns, axes=(1, 2)) for turns in range(4))
        return jnp.stack([jax.nn.log_softmax(method.predict(state, x)) for x in turned]).mean(0)

    return method.replace(predict=predict)
