"""OWM's projector (Zeng et al., 2019), in a square-root form that is sound in float32.

P's smallest eigenvalues fall to 1e-9 and below, where rounding in the textbook update turns them
negative. Keeping S with P = S Sᵀ rules that out, and S's singular values only fall to about 3e-5.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    # GPUs and TPUs would otherwise round the factors to 10 or 7 bits.
    return jnp.matmul(a, b, precision="highest")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Projector:
    """P = (I + Σ r rᵀ/α)⁻¹ over the inputs r seen so far, each with the α of its own update.

    Example:
      projector = Projector.identity(784).update(rows, alpha=0.1)
      gradient = projector.project(gradient)

    Attributes:
      root: S [D, D], with P = S Sᵀ.
    """

    root: jax.Array

    @classmethod
    def identity(cls, size: int) -> Self:
        return cls(jnp.eye(size, dtype=jnp.float32))

    @property
    def matrix(self) -> jax.Array:
        return _dot(self.root, self.root.T)

    @property
    def capacity(self) -> jax.Array:
        """trace(P) / D: the share of input directions in which the layer can still learn."""
        return jnp.square(self.root).sum() / len(self.root)

    def project(self, gradient: jax.Array) -> jax.Array:
        """Returns P G, for G [D, outputs]."""
        return _dot(self.root, _dot(self.root.T, gradient))

    def update(self, rows: jax.Array, alpha: ArrayLike) -> Self:
        """Takes in `rows` [M, D]. It equals, for each row r, k = P r; P ← P − k kᵀ/(α + rᵀk).

        With V = rows·S and the QR decomposition [√α·I; Vᵀ] = [Q₁; Q₂] U, the new root is
        S (I − Q₂ (I + Q₁ᵀ)⁻¹ Q₂ᵀ).
        """
        v = _dot(rows.astype(jnp.float32), self.root)
        if len(v) > len(self.root):  # only VᵀV matters, and D rows can carry it
            v = jnp.linalg.qr(v, mode="r")
        identity = jnp.eye(len(v))
        q, u = jnp.linalg.qr(jnp.concatenate([jnp.sqrt(alpha) * identity, v.T]))
        q *= jnp.sign(u.diagonal())  # a positive diagonal keeps I + Q₁ far from singular
        q1, q2 = q[: len(v)], q[len(v) :]
        return type(self)(
            self.root - _dot(_dot(self.root, q2), solve_triangular(identity + q1, q2.T, trans="T"))
        )

    def update_and_project(
        self, row: jax.Array, alpha: ArrayLike, inputs: jax.Array
    ) -> tuple[Self, jax.Array]:
        """Takes in one `row` [D], and returns the new projector and `inputs` [B, D] times its P.

        A dense layer's gradient is Xᵀ Δ, so (X P)ᵀ Δ projects it at the cost of B rows rather than
        of the layer's width. This is `update` for M = 1, arranged to read S only three times.
        """
        products = _dot(jnp.concatenate([row[None], inputs]), self.root)
        v, in_root = products[0], products[1:]
        total = alpha + _dot(v, v)
        in_root -= jnp.outer(_dot(in_root, v) / total, v)
        products = jnp.einsum(
            "bd,ed->be", jnp.concatenate([v[None], in_root]), self.root, precision="highest"
        )
        k, projected = products[0], products[1:]
        return type(self)(
            self.root - jnp.outer(k / (total + jnp.sqrt(alpha * total)), v)
        ), projected
