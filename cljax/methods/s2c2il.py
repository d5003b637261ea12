"""Self-supervised curriculum-based class-incremental learning: a pretext stage before OWM."""

from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import optax

from cljax.backends.keys import fast_key, split
from cljax.config.benchmarks import MNIST, NARROW, PHOTOS, SAMPLES
from cljax.config.parameters import Positive, Weight, between
from cljax.config.registry import register
from cljax.core import Batch, Method, Metrics, PyTree, Stage, State
from cljax.data.augment import to_float
from cljax.errors import UserError
from cljax.models.convnet import ConvNet
from cljax.models.network import eval_forward, merge_trees, train_forward
from cljax.objectives import norm_penalty, squared_penalty
from cljax.steps import pretexts
from cljax.steps.closed_form import ClosedForm
from cljax.steps.optimizer import Optimizer
from cljax.steps.setup import Setup

_MOMENTUM = 0.9
_PRESETS = {
    "*": {"method.smoothing": True},
    PHOTOS: {"model.kernel_size": 3, "train.learning_rate": 0.1},
    MNIST: {"method.pretext_epochs": 2.0},
    # The blur slows learning, so that on OWM's budget the last classes are never predicted.
    SAMPLES: {"train.epochs": 5.0, "train.learning_rate": 0.03, "method.smoothing_epochs": 2},
    # These are split_mnist's settings, because OWM's MLP has no convolution blocks for the pretext.
    "disjoint_mnist": NARROW
    | {
        "train.epochs": 3.0,
        "run.eval_batch_size": 200,
        "method.restart_momentum": True,
        "method.clip_first": False,
        "method.dense_alpha": (1.0,),
        "method.dense_alpha_decay": (1e-4, 0.01, 0.1),
        "method.sigma": 0.9,
        "method.sigma_ratio": 0.95,
        "method.smoothing_epochs": 1,
    },
    "cifar10": {"method.weight_epochs": 5.0},  # chosen on validation data
    "cifar10_small": {"method.pretext_epochs": 4.0},
    "images": {"method.pretext_epochs": 5.0},
    "svhn": {"method.penalty_a": 5.0, "method.penalty_b": 12.0},
}


@register(
    "S²C²IL",
    "a pretext on stochastic labels, then OWM with a smoothing curriculum",
    bases=("owm",),
    presets=_PRESETS,
    benchmark="split_sample",
)
def s2c2il(
    base: Method,
    pretext: Literal["sla", "rotation", "colourisation", "none"] = "sla",
    pretext_heads: Annotated[int, between(1, 64)] = 3,
    pretext_classes: Annotated[int, between(2, 10_000)] = 2,
    pretext_epochs: Positive = 50.0,
    pretext_learning_rate: Positive = 1e-3,
    pretext_weight_decay: Weight = 1e-5,
    weight_sharing: bool = True,
    penalty: Literal["code", "paper"] = "code",
    penalty_a: Weight = 10.0,
    penalty_b: Weight = 18.0,
    pretext_optimizer: optax.GradientTransformation | None = None,
) -> Method:
    """Trains the convolution blocks on a self-supervised pretext task before each task of the base.

    The pretext's gradients are not projected. From the second task on, a penalty keeps the blocks
    that it shares with the classifier near their values after the previous task.

    Args:
      base: the method that learns the classes. In the paper it is `owm(setup, smoothing=True)`.
      pretext: the pretext task. `sla` is stochastic label augmentation, which predicts random
        labels.
      pretext_heads: the number of random labels for each image in `sla`.
      pretext_classes: the number of values that each random label can take.
      pretext_epochs: the epochs of the pretext in each task, in addition to the base's.
      pretext_learning_rate: the learning rate of the pretext's SGD, whose momentum is 0.9.
      pretext_weight_decay: the weight decay of the pretext's SGD.
      weight_sharing: whether the pretext has a last block of its own, which the classifier never
        sees. Without it, the pretext's heads read the shared blocks directly.
      penalty: the form of the penalty: plain norms as in the authors' `code`, or squared norms as
        in the `paper`.
      penalty_a: the weight of the term that keeps the shared blocks near the previous task's.
      penalty_b: the weight of the term that shrinks the pretext's heads (`code`) or the shared
        blocks (`paper`).
      pretext_optimizer: an Optax optimiser that replaces the pretext's SGD.
    """
    if pretext == "none":
        return base
    setup: Setup | None = base.setup
    if setup is None:
        raise UserError("S²C²IL needs its base's network. Give the base's Method its setup.")
    blocks = {path[1] for path in setup.require_maps("S²C²IL's pretext", "method.pretext=none")}
    setup.require_boundaries("S²C²IL")
    if pretext == "sla":
        task = pretexts.stochastic_label_augmentation(pretext_heads, pretext_classes)
    else:
        make = {"rotation": pretexts.rotation, "colourisation": pretexts.colourisation}[pretext]
        task = make(setup.image_shape)
    network = setup.network
    block = getattr(network.backbone, "next_block", ConvNet().next_block)()
    heads = pretexts.PretextHeads(task.heads, task.outputs, block if weight_sharing else None)
    decay = optax.add_decayed_weights(pretext_weight_decay)
    sgd = optax.chain(decay, optax.sgd(pretext_learning_rate, _MOMENTUM))
    optimizer = Optimizer("pretext", pretext_optimizer or sgd)

    def shared_blocks(params: PyTree) -> PyTree:
        backbone = setup.trained(params).get("backbone", {})
        return {name: layer for name, layer in backbone.items() if name in blocks}

    def trained(state: State) -> dict[str, PyTree]:
        return {"shared": shared_blocks(state.params), "own": state.memory["pretext"]}

    def init(key: jax.Array) -> State:
        state, own_key = base.init(key), jax.random.fold_in(fast_key(key), 1)
        blank = jnp.zeros((1, *setup.image_shape))
        maps = eval_forward(network, state.params, state.batch_stats, blank, (), maps_only=True)
        own = heads.init({"params": own_key, "dropout": own_key}, maps["features"])["params"]
        return begin(state.with_memory(pretext=own), key)

    def begin(state: State, key: jax.Array) -> State:
        seed = jax.random.bits(fast_key(key))
        state = state.with_memory(previous_blocks=shared_blocks(state.params), label_seed=seed)
        return optimizer.init(state, trained(state))

    def penalty_of(params: PyTree, previous: PyTree) -> jax.Array:
        if penalty == "paper":
            return squared_penalty(params["shared"], previous, penalty_a, penalty_b)
        dense = {name: layer for name, layer in params["own"].items() if name != "block"}
        return norm_penalty(params["shared"], previous, dense, penalty_a, penalty_b)

    def step(state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        pose_key, shared_key, own_key = split(key, 3)
        task_key = jax.random.key(state.memory["label_seed"], impl=jax.random.key_impl(pose_key))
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
        updates, state = optimizer.updates(state, batch, trained(state), gradients)
        params: Any = optax.apply_updates(trained(state), updates)
        state = state.replace(params=with_blocks(state.params, params["shared"]))
        return state.with_memory(pretext=params["own"]), metrics

    def movement(state: State) -> Metrics:
        previous = state.memory["previous_blocks"]
        distance = optax.tree.norm(optax.tree.sub(shared_blocks(state.params), previous))
        return {"shared_movement": distance / jnp.maximum(optax.tree.norm(previous), 1e-30)}

    stage = Stage("pretext", pretext_epochs, step, begin=begin, diagnostics=movement)
    if isinstance(base, ClosedForm):  # its features must not move after the first task
        return base.replace(
            init=init,
            first_stages=(stage, *base.first_stages),
            stages=lambda index: base.stages(index) if index else (stage, *base.stages(0)),
        )
    return base.replace(init=init, stages=lambda index: (stage, *base.stages(index)))


def with_blocks(params: PyTree, blocks: PyTree) -> PyTree:
    return merge_trees(params, {"backbone": blocks})
