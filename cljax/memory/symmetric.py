"""A symmetric matrix in half the room, after LAPACK's rectangular full packed format.

With h = ⌈D/2⌉, the matrix is padded to [[A, Bᵀ], [B, C]], in blocks of h × h. The rectangle
[2h + 1, h] holds B, and below it C's upper triangle over A's lower one.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cljax.backends.precision import dot


def packed_shape(size: int) -> tuple[int, int]:
    half = (size + 1) // 2
    return 2 * half + 1, half


def _joined(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    triangles = jnp.pad(jnp.tril(a), ((1, 0), (0, 0))) + jnp.pad(jnp.triu(c), ((0, 1), (0, 0)))
    return jnp.concatenate([b, triangles])


def pack(matrix: ArrayLike) -> jax.Array:
    even = jnp.pad(matrix, (0, jnp.shape(matrix)[0] % 2))
    half = len(even) // 2
    return _joined(even[:half, :half], even[half:, :half], even[half:, half:])


def packed_gram(rows: jax.Array) -> jax.Array:
    """Returns `pack(RᵀR)` for rows R [B, D], with three of the four blocks' products."""
    left, right = jnp.split(jnp.pad(rows, ((0, 0), (0, rows.shape[1] % 2))), 2, axis=1)
    return _joined(dot(left.T, left), dot(right.T, left), dot(right.T, right))


def unpack(packed: jax.Array, size: int) -> jax.Array:
    half = packed.shape[1]
    a, b, c = jnp.tril(packed[half + 1 :]), packed[:half], jnp.triu(packed[half:-1])
    return jnp.block([[a + jnp.tril(a, -1).T, b.T], [b, c + jnp.triu(c, 1).T]])[:size, :size]
