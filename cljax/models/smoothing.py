"""The Gaussian filter of S²C²IL's curriculum. σ is an array, so a new σ needs no compilation."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def _taps(sigma: ArrayLike) -> jax.Array:
    weights = jnp.exp(-jnp.array([1.0, 0.0, 1.0]) / (2 * jnp.square(sigma)))
    return weights / weights.sum()


def gaussian_kernel(sigma: ArrayLike) -> jax.Array:
    """The 3×3 kernel proportional to exp(−(x² + y²) / 2σ²), with sum 1."""
    return jnp.outer(_taps(sigma), _taps(sigma))


def gaussian_blur(maps: jax.Array, sigma: ArrayLike) -> jax.Array:
    """Convolves each channel of [B, H, W, C] with `gaussian_kernel`, over a border of zeros."""
    side, centre, _ = _taps(sigma).astype(maps.dtype)
    padded = jnp.pad(maps, ((0, 0), (1, 1), (1, 1), (0, 0)))
    rows = centre * padded[:, 1:-1] + side * (padded[:, :-2] + padded[:, 2:])
    return centre * rows[:, :, 1:-1] + side * (rows[:, :, :-2] + rows[:, :, 2:])
