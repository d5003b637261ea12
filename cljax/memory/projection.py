"""Orthogonal weight modification (OWM) as an Optax transformation, for any Flax Linen model.

It covers the kernel and the bias of every `nn.Dense`, and of every two-dimensional `nn.Conv`
without groups, dilation or periodic padding. All other gradients pass through unchanged.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import ArrayLike

from cljax.backends.convolution import patches
from cljax.backends.precision import dot
from cljax.core import PyTree
from cljax.memory.projector import Projector, Update, update_projectors
from cljax.models.taps import LayerPath, PerLayer, tap_layers
from cljax.objectives import masked_mean

_PATCH_STRIDE = 2
Result = TypeVar("Result")


def layer_name(path: LayerPath) -> str:
    return ".".join(path)


def projector_sizes(params: PyTree) -> dict[LayerPath, int]:
    """Returns each covered layer's number of inputs. A bias counts as a constant input of 1."""
    flat = flatten_dict(params)
    return {
        path[:-1]: math.prod(leaf.shape[:-1]) + ((*path[:-1], "bias") in flat)
        for path, leaf in sorted(flat.items())
        if path[-1] == "kernel" and leaf.ndim in (2, 4)
    }


def mean_rows(layer: nn.Module, inputs: jax.Array, mask: jax.Array | None) -> jax.Array | None:
    """Returns the rows [M, D] that a batch adds to a layer's projector, or None if it has none.

    A dense layer adds its mean input. A convolution adds the patches of its padded mean input.
    """
    mean = masked_mean(inputs.astype(jnp.float32), mask)
    if not isinstance(layer, nn.Conv):
        return mean.reshape(-1, mean.shape[-1])
    dilations = np.hstack([layer.kernel_dilation or 1, layer.input_dilation or 1])
    if inputs.ndim != 4 or layer.feature_group_count != 1 or (dilations != 1).any():
        return None
    size: Any = layer.kernel_size
    padding: Any = layer.padding
    if padding in ("SAME", "VALID"):
        strides = np.broadcast_to(layer.strides or 1, 2).tolist()
        padding = jax.lax.padtype_to_pads(mean.shape[:2], size, strides, padding)
    elif isinstance(padding, str):
        return None
    sides = [np.broadcast_to(p, 2) for p in ([padding] * 2 if np.isscalar(padding) else padding)]
    padded = jnp.pad(mean, np.array([*sides, (0, 0)]).clip(0))
    windows = patches(padded[None], size, (_PATCH_STRIDE, _PATCH_STRIDE))
    return windows.reshape(-1, windows.shape[-1])


def with_mean_inputs(
    apply: Callable[[], Result], mask: jax.Array | None = None
) -> tuple[Result, PerLayer]:
    """Calls `apply`, which runs a model on a batch, and returns its result and `mean_inputs`.

    `mean_inputs` has the `mean_rows` of each layer, which `orthogonal_projection` takes.
    """
    result, rows, _ = tap_layers(apply, read=lambda layer, x: mean_rows(layer, x, mask))
    return result, rows


def orthogonal_projection() -> optax.GradientTransformationExtraArgs:
    """Returns a transformation that projects gradients away from each layer's earlier inputs.

    Each step updates a layer's projector P with the batch's mean input, and then multiplies the
    layer's gradient by P.

    `update` takes these keyword arguments:
      mean_inputs: the second result of `with_mean_inputs`.
      alpha: one number, or one for each layer's path. A smaller α protects old inputs more.
      factors: optionally (inputs X, output gradients Δ) for dense layers. It is faster, and
        replaces those layers' incoming gradients by Xᵀ Δ.

    Example:
      optimizer = optax.chain(orthogonal_projection(), optax.sgd(0.02, momentum=0.9))

      def loss_of(params):
          logits, rows = with_mean_inputs(lambda: model.apply({"params": params}, images))
          return cross_entropy(logits, labels), rows

      gradients, rows = jax.grad(loss_of, has_aux=True)(params)
      updates, state = optimizer.update(gradients, state, mean_inputs=rows, alpha=0.1)
    """

    def init(params: PyTree) -> Any:
        sizes = projector_sizes(params)
        return {layer_name(path): Projector.identity(size) for path, size in sizes.items()}

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        mean_inputs: PerLayer,
        alpha: ArrayLike | Mapping[LayerPath, ArrayLike],
        factors: Mapping[LayerPath, tuple[jax.Array, jax.Array]] | None = None,
        **_: Any,
    ) -> tuple[PyTree, Any]:
        flat, projectors, factors = flatten_dict(updates), dict(state), factors or {}
        layers = _updates_by_layer(projectors, updates, mean_inputs, alpha)
        whole = {layer_name(path): layers[path] for path in layers if path not in factors}
        projectors |= zip(whole, update_projectors(list(whole.values())), strict=True)
        for path, (projector, rows, strength) in layers.items():
            name, kernel, bias = layer_name(path), (*path, "kernel"), (*path, "bias")
            if path in factors:
                inputs, deltas = (factor.astype(jnp.float32) for factor in factors[path])
                projectors[name], inputs = projector.update_and_project(
                    rows[0], strength, _with_constant(inputs, bias in flat)
                )
                projected = dot(inputs.T, deltas)
            else:
                parts = [flat[key] for key in (kernel, bias) if key in flat]
                gradient = jnp.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])
                projected = projectors[name].project(gradient)
            if bias in flat:
                projected, flat[bias] = projected[:-1], projected[-1]
            flat[kernel] = projected.reshape(flat[kernel].shape)
        return unflatten_dict(flat), projectors

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def protect_inputs(
    projectors: dict[str, Projector],
    params: PyTree,
    mean_inputs: PerLayer,
    alpha: Mapping[LayerPath, ArrayLike],
) -> dict[str, Projector]:
    """Updates the projectors as `orthogonal_projection` does, and projects no gradient."""
    layers = _updates_by_layer(projectors, params, mean_inputs, alpha)
    updated = update_projectors(list(layers.values()))
    return projectors | dict(zip(map(layer_name, layers), updated, strict=True))


def _updates_by_layer(
    projectors: Mapping[str, Projector],
    params: PyTree,
    mean_inputs: PerLayer,
    alpha: ArrayLike | Mapping[LayerPath, ArrayLike],
) -> dict[LayerPath, Update]:
    flat, layers = flatten_dict(params), {}
    for path, rows in mean_inputs.items():
        if rows is None:
            continue
        if (name := layer_name(path)) not in projectors:
            raise ValueError(f"No projector for {name}: give `init` the tree under 'params'.")
        strength = alpha[path] if isinstance(alpha, Mapping) else alpha
        layers[path] = projectors[name], _with_constant(rows, (*path, "bias") in flat), strength
    return layers


def _with_constant(rows: jax.Array, has_bias: bool) -> jax.Array:
    return jnp.pad(rows, ((0, 0), (0, 1)), constant_values=1) if has_bias else rows
