"""The supervised contrastive loss."""

from typing import Any

import jax
import jax.numpy as jnp

from cljax.objectives.classification import masked_mean


def unit_rows(rows: jax.Array) -> jax.Array:
    """Scales rows [..., D] to length 1. A zero row stays zero, with a finite gradient."""
    return rows * jax.lax.rsqrt(jnp.maximum((rows * rows).sum(axis=-1, keepdims=True), 1e-12))


def supcon_loss(
    view_a: jax.Array,
    view_b: jax.Array,
    labels: jax.Array | None = None,
    *,
    temperature: float = 0.07,
    mask: jax.Array | None = None,
) -> jax.Array:
    """SupCon (Khosla et al., 2020), or SimCLR's loss when there are no labels.

    With z the 2B normalised embeddings, and P(i) the others that share i's label:

        L = mean_i [ log Σ_{k≠i} exp(z_i·z_k / τ) − mean_{p∈P(i)} z_i·z_p / τ ]

    P(i) is never empty, because it holds the other view of the same image.

    Args:
      view_a: [B, D], not necessarily normalised.
      view_b: [B, D], the second view of the same images.
      labels: [B].
      temperature: τ.
      mask: [B]. The other rows are neither anchors, positives nor negatives.
    """
    size = len(view_a)
    labels = jnp.arange(size) if labels is None else labels
    mask = jnp.ones(size, bool) if mask is None else mask
    z = unit_rows(jnp.concatenate([view_a, view_b]).astype(jnp.float32))
    return _supcon(z * temperature**-0.5, jnp.tile(labels, 2), jnp.tile(mask, 2))


def _loss_and_gradient(
    z: jax.Array, labels: jax.Array, mask: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """S = Z Zᵀ is symmetric, so the gradient is one product where autodiff would take two."""
    similarities = z @ z.T
    is_pair = mask[:, None] & mask & ~jnp.eye(len(z), dtype=bool)
    log_sums = jax.nn.logsumexp(jnp.where(is_pair, similarities, -1e9), axis=1)
    same_class = ((labels[:, None] == labels) & is_pair).astype(z.dtype)
    shares = same_class / jnp.maximum(same_class.sum(axis=1, keepdims=True), 1)
    loss = masked_mean(log_sums - (shares * similarities).sum(axis=1), mask)
    softmaxes = jnp.exp(similarities - log_sums[:, None]) + jnp.exp(similarities - log_sums)
    weights = jnp.where(is_pair, softmaxes - 2 * shares, 0)
    return loss, weights @ z / jnp.maximum(mask.sum(), 1)


@jax.custom_jvp
def _supcon(z: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
    return _loss_and_gradient(z, labels, mask)[0]


@_supcon.defjvp
def _supcon_jvp(inputs: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> Any:
    loss, gradient = _loss_and_gradient(*inputs)
    return loss, (gradient * tangents[0]).sum()
