"""What a ridge classifier needs to know of all the features that it has ever seen."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve
from jax.typing import ArrayLike


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ClassStatistics:
    """Sums over examples, so their order does not matter.

    They carry the same information as G = Σ f fᵀ and C = Σ f yᵀ. Centred by class, they stay
    accurate in float32 and let the classes be weighed anew.

    Attributes:
      counts: [K].
      means: [K, D].
      scatter: [D, D], Σ (f − mean of its class)(f − mean of its class)ᵀ.
    """

    counts: jax.Array
    means: jax.Array
    scatter: jax.Array

    @classmethod
    def empty(cls, classes: int, size: int) -> Self:
        return cls(jnp.zeros(classes), jnp.zeros((classes, size)), jnp.zeros((size, size)))

    def add(self, features: jax.Array, labels: jax.Array, mask: jax.Array, sign: int = 1) -> Self:
        """Adds `features` [B, D] where `mask` holds or, with `sign` −1, takes added ones out."""
        weights, classes = mask.astype(jnp.float32), len(self.counts)
        # Only the batch's classes are read and written, so the cost does not grow with K.
        touched, places = jnp.unique(
            labels, return_inverse=True, size=min(len(labels), classes), fill_value=classes
        )
        before, means = self.counts[touched], self.means[touched]
        batch_counts = jax.ops.segment_sum(weights, places, len(touched))
        batch_sums = jax.ops.segment_sum(features * weights[:, None], places, len(touched))
        batch_means = batch_sums / batch_counts.clip(1)[:, None]
        counts, shifts = before + sign * batch_counts, batch_means - means
        means += (sign * batch_counts / counts.clip(1))[:, None] * shifts
        # Chan's rule for merging two scatters, with the term for the shifted means folded in.
        shifts *= jnp.sqrt(before / counts.clip(1))[:, None]
        rows = (features - (batch_means - shifts)[places]) * weights[:, None]
        return type(self)(
            self.counts.at[touched].set(counts, mode="drop"),
            self.means.at[touched].set(means, mode="drop"),
            self.scatter + _dot(sign * rows.T, rows),
        )

    def solve(self, ridge: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """Returns the weights [D, K] and biases [K] of ridge regression on one-hot targets.

        Every class counts as if it had the mean number of examples, n̄. With M the class means
        less their own mean, A = scatter + n̄·MᵀM and λ = ridge·trace(A)/D:

            W = (A + λI)⁻¹ n̄·Mᵀ
        """
        present = self.counts > 0
        classes = present.sum().clip(1)
        centre = (self.means * present[:, None]).sum(axis=0) / classes
        centred = (self.means - centre) * present[:, None]
        targets = centred.T * self.counts.sum() / classes
        gram = self.scatter + _dot(targets, centred)
        strength = jnp.maximum(ridge * gram.trace() / len(gram), 1e-12)
        weights = cho_solve(cho_factor(gram + strength * jnp.eye(len(gram)), lower=True), targets)
        return weights, present / classes - _dot(centre, weights)
