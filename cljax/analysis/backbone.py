"""Looks inside any method's `predict`, at the `Network` that it applies.

`predict` may apply the network several times, to turned copies, under `vmap`, or with weights from
its memory. So it is traced only to learn which network, weights and options it uses first; that
network is then applied to the images as they are.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cljax.analysis.result import Unsuited
from cljax.core import State
from cljax.data.augment import to_float
from cljax.data.examples import Examples
from cljax.models.network import Network
from cljax.models.taps import LayerPath

Predict = Callable[[State, jax.Array], jax.Array]
# Called with each module that has just run, its options and its output. Returns the output.
Watcher = Callable[[nn.Module, dict[str, Any], Any], Any]

_ARGUMENTS = ("images", "heads", "mask", "train")


def _watched(watcher: Watcher, function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output = call(*args, **kwargs)
        is_call = context.method_name == "__call__"
        return watcher(context.module, kwargs, output) if is_call else output

    # A `jit` within would reuse an earlier trace, and call no module.
    with jax.disable_jit(), nn.intercept_methods(intercept):
        return function(*inputs, **options)


def _apply_backbone(
    predict: Predict, state: State, images: jax.Array
) -> tuple[jax.Array, dict[LayerPath, jax.Array]]:
    """Returns the features [B, D], and the layers' outputs [B, h, w, K] in the order computed."""
    calls: list[tuple[Network, Any, dict[str, Any]]] = []
    maps: dict[LayerPath, jax.Array] = {}

    def note_network(module: nn.Module, options: dict[str, Any], output: Any) -> Any:
        if isinstance(module, Network) and not calls:
            own = {name: value for name, value in options.items() if name not in _ARGUMENTS}
            calls.append((*module.unbind(), own))
        return output

    def note_maps(module: nn.Module, options: dict[str, Any], output: Any) -> Any:
        if getattr(output, "ndim", 0) == 4:
            maps[module.path] = output
        return output

    _watched(note_network, predict, state, images)
    if not calls:
        raise Unsuited("the method predicts without a backbone network.")
    network, variables, options = calls[0]
    outputs = _watched(
        note_maps, network.apply, variables, to_float(images), (), None, False, **options
    )
    return outputs["features"].reshape(len(images), -1), maps


def features(predict: Predict, state: State, images: jax.Array) -> jax.Array:
    """Maps uint8 images [B, H, W, C] to the backbone's features [B, D]."""
    return _apply_backbone(predict, state, images)[0]


def grad_cam(predict: Predict, state: State, images: jax.Array, labels: jax.Array) -> jax.Array:
    """Grad-CAM (Selvaraju et al., 2017): ReLU(Σ_k α_k A_k), with α_k = mean_ij ∂y/∂A_kij.

    A [h, w, K] is the output of the backbone's last layer that gives maps, and y is what `predict`
    gives for the label. Where `predict` makes several passes, α adds up their gradients.

    Args:
      predict: a method's.
      state: that method's.
      images: uint8 [B, H, W, C].
      labels: [B], the classes to explain.

    Returns:
      [B, h, w].
    """
    by_layer = _apply_backbone(predict, state, images)[1]
    if not by_layer:
        raise Unsuited("its network has no convolution, and so no feature maps.")
    path, maps = by_layer.popitem()
    _, height, width, channels = maps.shape

    def score(offsets: jax.Array, image: jax.Array, label: jax.Array) -> jax.Array:
        def add(module: nn.Module, options: dict[str, Any], output: Any) -> Any:
            return output + offsets.astype(output.dtype) if module.path == path else output

        return _watched(add, predict, state, image[None])[0, label]

    # The gradient by an offset to a whole channel is the sum of the gradients over its positions.
    sums = jax.vmap(jax.grad(score), (None, 0, 0))(jnp.zeros(channels), images, labels)
    # A square root after the backbone has an infinite slope where a channel is all zero.
    weights = jnp.where(jnp.isfinite(sums), sums, 0) / (height * width)
    return jax.nn.relu(jnp.einsum("bijk,bk->bij", maps.astype(jnp.float32), weights))


class Backbone:
    """`features` and `grad_cam` of one method, compiled once, for any number of examples."""

    def __init__(self, predict: Predict) -> None:
        self._features = jax.jit(lambda state, images, _: features(predict, state, images))
        self._grad_cam = jax.jit(functools.partial(grad_cam, predict))

    def features(self, state: State, examples: Examples, batch_size: int) -> np.ndarray:
        return _in_batches(self._features, state, examples, batch_size)

    def grad_cam(self, state: State, examples: Examples, batch_size: int) -> np.ndarray:
        return _in_batches(self._grad_cam, state, examples, batch_size)


def _in_batches(
    function: Callable[..., jax.Array], state: State, examples: Examples, batch_size: int
) -> np.ndarray:
    parts = []
    for start in range(0, len(examples), batch_size):
        rows = np.minimum(np.arange(start, start + batch_size), len(examples) - 1)
        parts.append(np.asarray(function(state, examples.read(rows), examples.labels[rows])))
    return np.concatenate(parts)[: len(examples)]
