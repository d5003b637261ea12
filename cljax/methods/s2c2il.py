"""Self-supervised curriculum-based class-incremental learning: a pretext stage before OWM."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from cljax.core import Batch, Method, Metrics, PyTree, Stage, State
from cljax.data.augment import to_float
from cljax.errors import UserError
from cljax.models.convnet import ConvBlock, ConvNet
from cljax.models.mlp import MLP
from cljax.models.network import eval_forward, train_forward
from cljax.objectives import norm_penalty, squared_penalty
from cljax.steps import pretexts
from cljax.steps.setup import Setup

_MOMENTUM = 0.9


def s2c2il(
    base: Method,
    pretext: str = "sla",
    pretext_heads: int = 3,
    pretext_classes: int = 2,
    pretext_epochs: float = 50,
    pretext_learning_rate: float = 1e-3,
    pretext_weight_decay: float = 1e-5,
    weight_sharing: bool = True,
    penalty: str = "code",
    penalty_a: float = 10.0,
    penalty_b: float = 18.0,
) -> Method:
    """Before each task, trains the base's convolution blocks on a pretext, without projection.

    Args:
      base: in the paper, `owm(setup, smoothing=True)`.
      pretext: `sla`, `rotation`, `colourisation` or `none`.
      pretext_heads: M, the number of random labels for each image.
      pretext_classes: C, the number of values that each can take.
      pretext_epochs: for each task, on top of the base's.
      pretext_learning_rate: of SGD with momentum 0.9.
      pretext_weight_decay: likewise.
      weight_sharing: whether the pretext has a last block of its own, which the classifier never
        sees. Without it the heads sit right on the shared blocks.
      penalty: `code` for `norm_penalty`, `paper` for `squared_penalty`; from the second task on.
      penalty_a: holds the shared blocks near the previous task's.
      penalty_b: shrinks the heads (`code`) or the shared blocks (`paper`).
    """
    if pretext == "none":
        return base
    setup: Setup | None = getattr(base, "setup", None)
    if setup is None or isinstance(setup.network.backbone, MLP):
        raise UserError(
            "S²C²IL's pretext trains the convolution blocks of its base, and this one has none. "
            "Use method.base=owm with model.name=convnet."
        )
    setup.require_boundaries("S²C²IL")
    if pretext == "sla":
        task = pretexts.stochastic_label_augmentation(pretext_heads, pretext_classes)
    else:
        make = {"rotation": pretexts.rotation, "colourisation": pretexts.colourisation}[pretext]
        task = make(setup.image_shape)
    network = setup.network
    like = network.backbone if isinstance(network.backbone, ConvNet) else ConvNet()
    block = ConvBlock(2 * like.channels[-1], like.kernel_size, like.dropout_rate, like.use_bias)
    heads = pretexts.PretextHeads(task.heads, task.outputs, block if weight_sharing else None)
    optimizer = optax.chain(
        optax.add_decayed_weights(pretext_weight_decay), optax.sgd(pretext_learning_rate, _MOMENTUM)
    )

    def trained(state: State) -> dict[str, PyTree]:
        return {"shared": shared_blocks(state.params), "own": state.memory["pretext"]}

    def init(key: jax.Array) -> State:
        state, own_key = base.init(key), jax.random.fold_in(key, 1)
        blank = jnp.zeros((1, *setup.image_shape))
        maps = eval_forward(network, state.params, state.batch_stats, blank, (), maps_only=True)
        own = heads.init({"params": own_key, "dropout": own_key}, maps["features"])["params"]
        return begin(state.with_memory(pretext=own), key)

    def begin(state: State, key: jax.Array) -> State:
        return state.with_memory(
            previous_blocks=shared_blocks(state.params), label_seed=jax.random.bits(key)
        ).with_optimizers(pretext=optimizer.init(trained(state)))

    def penalty_of(params: PyTree, previous: PyTree) -> jax.Array:
        if penalty == "paper":
            return squared_penalty(params["shared"], previous, penalty_a, penalty_b)
        dense = {name: layer for name, layer in params["own"].items() if name != "block"}
        return norm_penalty(params["shared"], previous, dense, penalty_a, penalty_b)

    def step(state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        pose_key, shared_key, own_key = jax.random.split(key, 3)
        task_key = jax.random.key(state.memory["label_seed"], impl=jax.random.key_impl(key))
        inputs, targets = task.pose(to_float(batch.images), batch.ids, task_key, pose_key)

        def loss_of(params: PyTree) -> tuple[jax.Array, Metrics]:
            maps, _ = train_forward(
                network,
                with_blocks(state.params, params["shared"]),
                state.batch_stats,
                inputs,
                batch.mask,
                shared_key,
                heads=(),
                maps_only=True,
            )
            outputs: Any = heads.apply(
                {"params": params["own"]},
                maps["features"].astype(network.dtype),
                rngs={"dropout": own_key},
            )
            extra = jnp.where(
                state.task > 0, penalty_of(params, state.memory["previous_blocks"]), 0
            )
            loss = task.loss(outputs, targets, batch.mask) + extra
            return loss, {"loss": loss, "penalty": extra}

        gradients, metrics = jax.grad(loss_of, has_aux=True)(trained(state))
        updates, velocity = optimizer.update(gradients, state.optimizers["pretext"], trained(state))
        params: Any = optax.apply_updates(trained(state), updates)
        state = state.replace(params=with_blocks(state.params, params["shared"]))
        return state.with_memory(pretext=params["own"]).with_optimizers(pretext=velocity), metrics

    def movement(state: State) -> Metrics:
        previous = state.memory["previous_blocks"]
        distance = optax.tree.norm(optax.tree.sub(shared_blocks(state.params), previous))
        return {"shared_movement": distance / optax.tree.norm(previous)}

    stage = Stage("pretext", pretext_epochs, step, begin=begin, diagnostics=movement)
    return Method(
        init=init,
        stages=lambda index: (stage, *base.stages(index)),
        predict=base.predict,
        end_task=base.end_task,
        pools_tasks=base.pools_tasks,
    )


def shared_blocks(params: PyTree) -> PyTree:
    """The backbone's parameters below its dense layers."""
    backbone = params["backbone"]
    return {name: layer for name, layer in backbone.items() if not name.startswith("dense")}


def with_blocks(params: PyTree, blocks: PyTree) -> PyTree:
    return params | {"backbone": params["backbone"] | blocks}
