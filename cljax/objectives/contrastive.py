"""The supervised contrastive loss."""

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
    a, b = unit_rows(view_a.astype(jnp.float32)), unit_rows(view_b.astype(jnp.float32))
    z, both_masks = jnp.concatenate([a, b]), jnp.tile(mask, 2)

    is_other = both_masks & ~jnp.eye(2 * size, dtype=bool)
    similarities = jnp.where(is_other, (z / temperature) @ z.T, -1e9)
    # Summing the positives before the product keeps them out of the [2B, 2B] matrix.
    same_class = ((labels[:, None] == labels) & mask).astype(z.dtype)
    positive_sums = jnp.tile(same_class @ (a + b), (2, 1)) - z
    positive_counts = jnp.maximum(jnp.tile(2 * same_class.sum(axis=1) - 1, 2), 1)
    attraction = (z * positive_sums).sum(axis=1) / (temperature * positive_counts)
    return masked_mean(jax.nn.logsumexp(similarities, axis=1) - attraction, both_masks)
