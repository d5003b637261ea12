"""Orthogonal weight modification (Zeng et al., 2019), with S²C²IL's smoothing as an option."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
import psutil
from flax.traverse_util import flatten_dict, unflatten_dict

from cljax.core import Batch, Method, Metrics, PyTree, Stage, State
from cljax.data.augment import to_float
from cljax.errors import UserError
from cljax.steps.projection import layer_name, mean_rows, orthogonal_projection, projector_sizes
from cljax.models.mlp import MLP
from cljax.models.network import eval_forward, init_network, train_forward
from cljax.models.taps import LayerPath, PerLayer, tap_layers, zero_offsets
from cljax.objectives import cross_entropy, masked_mean
from cljax.steps.setup import Setup

# A step or a save holds the projectors, their successors, and a copy on its way to the disk.
_COPIES_IN_MEMORY = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Projected(Method):
    """OWM, with the setup that a wrapper needs."""

    setup: Setup


def owm(
    setup: Setup,
    momentum: float = 0.9,
    restart_momentum: bool = True,
    clip_norm: float = 10.0,
    clip_first: bool = False,
    conv_alpha_decay: float = 1e-5,
    dense_alpha: Sequence[float] = (1.0,),
    dense_alpha_decay: Sequence[float] = (1e-4, 0.01, 0.1),
    smoothing: bool = False,
    sigma: float = 1.0,
    sigma_ratio: float = 0.9,
    smoothing_epochs: int = 10,
) -> Projected:
    """SGD on gradients that are projected away from the mean inputs of all earlier steps.

    Args:
      setup: the network and the budget.
      momentum: of SGD.
      restart_momentum: whether momentum starts from zero in each task.
      clip_norm: the limit on the norm of the whole projected gradient.
      clip_first: limit each layer's gradient before its projection instead.
      conv_alpha_decay: a convolution's α is this to the power of the progress λ through the task.
      dense_alpha: the dense layers' α at λ = 0, in order. The last serves for all further layers.
      dense_alpha_decay: likewise; a dense layer's α is dense_alpha·dense_alpha_decay^λ.
      smoothing: whether a Gaussian blurs the last feature maps, also at test time.
      sigma: its σ at the start of each task.
      sigma_ratio: σ is divided by this every `smoothing_epochs`.
      smoothing_epochs: the number of epochs between changes of σ.
    """
    setup.require_boundaries("OWM")
    if smoothing and isinstance(setup.network.backbone, MLP):
        raise UserError("An MLP has no feature maps to smooth. Set method.smoothing=False.")
    shapes, _ = jax.eval_shape(
        lambda: init_network(setup.network, jax.random.key(0), setup.image_shape)
    )
    sizes = projector_sizes(shapes)
    _check_projectors_fit(sizes)
    dense_layers = [path for path in sizes if flatten_dict(shapes)[*path, "kernel"].ndim == 2]
    projection, sgd = orthogonal_projection(), optax.sgd(setup.learning_rate, momentum)

    def alpha_of(path: LayerPath, progress: jax.Array) -> jax.Array:
        if path not in dense_layers:
            return conv_alpha_decay**progress
        start, decay = (
            values[min(dense_layers.index(path), len(values) - 1)]
            for values in (dense_alpha, dense_alpha_decay)
        )
        return start * decay**progress

    def blur(state: State) -> dict[str, Any]:
        return {"sigma": state.memory["sigma"]} if smoothing else {}

    def init(key: jax.Array) -> State:
        state = setup.new_state(key)
        state = state.with_memory(projectors=projection.init(state.params))
        state = state.with_memory(sigma=jnp.float32(sigma)) if smoothing else state
        return stop_momentum(state, key)

    def stop_momentum(state: State, key: jax.Array) -> State:
        return state.with_optimizers(sgd=sgd.init(state.params))

    def step(state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        if smoothing:
            state = state.with_memory(
                sigma=sigma / sigma_ratio ** (batch.epoch // smoothing_epochs)
            )
        gradients, rows, factors, batch_stats, metrics = _backward(
            setup, state, batch, key, blur(state)
        )
        if clip_first:
            gradients, factors = _clip_each_layer(gradients, factors, clip_norm)
        gradients, projectors = projection.update(
            gradients,
            state.memory["projectors"],
            mean_inputs=rows,
            alpha={path: alpha_of(path, batch.progress) for path in rows},
            factors=factors,
        )
        if not clip_first:
            gradients = optax.tree.scale(_clip_factor(gradients, clip_norm), gradients)
        updates, velocity = sgd.update(gradients, state.optimizers["sgd"])
        params = optax.apply_updates(state.params, updates)
        state = state.replace(params=params, batch_stats=batch_stats)
        return state.with_optimizers(sgd=velocity).with_memory(projectors=projectors), metrics

    def diagnostics(state: State) -> Metrics:
        projectors = state.memory["projectors"]
        return {f"capacity/{name}": projectors[name].capacity for name in projectors} | blur(state)

    def predict(state: State, images: jax.Array) -> jax.Array:
        return eval_forward(
            setup.network, state.params, state.batch_stats, to_float(images), **blur(state)
        )["class"]

    begin = stop_momentum if restart_momentum else None
    stages = (Stage("owm", setup.epochs, step, begin=begin, diagnostics=diagnostics),)
    return Projected(init=init, stages=lambda task: stages, predict=predict, setup=setup)


Factors = dict[LayerPath, tuple[jax.Array, jax.Array]]


def _backward(
    setup: Setup, state: State, batch: Batch, key: jax.Array, options: dict[str, Any]
) -> tuple[PyTree, PerLayer, Factors, PyTree, Metrics]:
    """Returns the gradients, mean inputs, dense layers' factors, batch statistics and metrics."""
    augment_key, dropout_key = jax.random.split(key)
    images = setup.training_inputs(batch.images, augment_key)

    def forward(params: PyTree) -> tuple[dict[str, jax.Array], PyTree]:
        return train_forward(
            setup.network, params, state.batch_stats, images, batch.mask, dropout_key, **options
        )

    def loss_of(params: PyTree, offsets: PerLayer) -> tuple[jax.Array, Any]:
        (outputs, batch_stats), taps, _ = tap_layers(
            lambda: forward(params), offsets, lambda layer, x: (x, mean_rows(layer, x, batch.mask))
        )
        loss = cross_entropy(outputs["class"], batch.labels, batch.mask)
        accuracy = 100 * masked_mean(outputs["class"].argmax(-1) == batch.labels, batch.mask)
        return loss, (taps, batch_stats, {"loss": loss, "accuracy": accuracy})

    offsets = zero_offsets(lambda: forward(state.params))
    (gradients, deltas), (taps, batch_stats, metrics) = jax.grad(loss_of, (0, 1), has_aux=True)(
        state.params, offsets
    )
    rows = {path: mean for path, (_, mean) in taps.items()}
    factors = {path: (taps[path][0], delta) for path, delta in deltas.items()}
    return gradients, rows, factors, batch_stats, metrics


def _clip_factor(tree: PyTree, limit: float) -> jax.Array:
    return limit / jnp.maximum(optax.tree.norm(tree), limit)


def _clip_each_layer(gradients: PyTree, factors: Factors, limit: float) -> tuple[PyTree, Factors]:
    flat = flatten_dict(gradients)
    scales = {
        layer: _clip_factor([leaf for path, leaf in flat.items() if path[:-1] == layer], limit)
        for layer in sorted({path[:-1] for path in flat})
    }
    clipped = unflatten_dict({path: scales[path[:-1]] * leaf for path, leaf in flat.items()})
    return clipped, {path: (x, scales[path] * delta) for path, (x, delta) in factors.items()}


def _check_projectors_fit(sizes: dict[LayerPath, int]) -> None:
    statistics = jax.local_devices()[0].memory_stats() or {}  # a CPU has none
    available = statistics.get("bytes_limit") or psutil.virtual_memory().total
    needed = sum(4 * size**2 for size in sizes.values())
    if _COPIES_IN_MEMORY * needed > available:
        largest = max(sizes, key=sizes.__getitem__)
        raise UserError(
            f"OWM's projectors would take {needed / 1e9:.1f} GB, and training {_COPIES_IN_MEMORY} "
            f"times that, but the device has {available / 1e9:.1f} GB. The largest is "
            f"{sizes[largest]}×{sizes[largest]}, for {layer_name(largest)}.\n"
            "Give that layer fewer inputs: lower model.channels, model.hidden or data.image_size."
        )
