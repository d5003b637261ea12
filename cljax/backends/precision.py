"""Products that must keep all of float32.

By default a GPU rounds a product's inputs to 10 bits, and a TPU to 7. A network's layers bear that.
Differences of nearly equal terms, inverses and the choice of a nearest neighbour do not.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def dot(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """`a @ b`, with no rounding of the inputs."""
    return jnp.matmul(a, b, precision="highest")
