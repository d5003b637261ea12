"""The diagonal Fisher information, from each example's own gradient."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from cljax.core import PyTree
from cljax.models.taps import PerLayer, tap_layers, zero_offsets

# How many examples' gradients are held at once, for layers that have no shortcut.
_GRADIENTS_AT_ONCE = 8


def fisher_sum(
    logits_of: Callable[[PyTree, jax.Array], jax.Array],
    params: PyTree,
    images: jax.Array,
    labels: jax.Array,
    mask: jax.Array,
) -> PyTree:
    """Returns Σ_i p(y_i|x_i)·(∇ log p(y_i|x_i))² over the unmasked examples, shaped as `params`.

    For a dense layer with inputs X and output gradients Δ this is (X²)ᵀ(p·Δ²), one matrix product.

    Args:
      logits_of: `(params, images [B, ...]) -> [B, classes]`, with rows independent of each other.
      params: Flax parameters.
      images: [B, ...].
      labels: [B].
      mask: [B].
    """

    def log_likelihoods(params: PyTree, images: jax.Array, labels: jax.Array) -> jax.Array:
        log_probabilities = jax.nn.log_softmax(logits_of(params, images))
        return jnp.take_along_axis(log_probabilities, labels[:, None], axis=1)[:, 0]

    def tapped(offsets: PerLayer) -> tuple[jax.Array, tuple[jax.Array, PerLayer]]:
        values, inputs, _ = tap_layers(lambda: log_likelihoods(params, images, labels), offsets)
        return values.sum(), (values, inputs)

    offsets = zero_offsets(lambda: logits_of(params, images))
    deltas, (values, inputs) = jax.grad(tapped, has_aux=True)(offsets)
    weights = jnp.where(mask, jnp.exp(values), 0)

    flat = flatten_dict(params)
    sums = {}
    for layer, delta in deltas.items():
        weighted = weights[:, None] * delta.astype(jnp.float32) ** 2
        sums[*layer, "kernel"] = (inputs[layer].astype(jnp.float32) ** 2).T @ weighted
        if (*layer, "bias") in flat:
            sums[*layer, "bias"] = weighted.sum(axis=0)

    def of_one(rest: PyTree, image: jax.Array, label: jax.Array) -> jax.Array:
        return log_likelihoods(unflatten_dict(flat | rest), image[None], label[None])[0]

    rest = {path: leaf for path, leaf in flat.items() if path not in sums}
    gradients_of = jax.vmap(jax.grad(of_one), in_axes=(None, 0, 0))
    totals = jax.tree.map(jnp.zeros_like, rest)
    for start in range(0, len(images) if rest else 0, _GRADIENTS_AT_ONCE):
        rows = slice(start, start + _GRADIENTS_AT_ONCE)
        for path, gradients in gradients_of(rest, images[rows], labels[rows]).items():
            totals[path] += jnp.tensordot(weights[rows], gradients**2, axes=1)
    return unflatten_dict(sums | totals)
