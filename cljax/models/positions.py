"""Bicubic resizing of a ViT's grid of positions, in the two ways that checkpoints expect."""

import jax
import jax.numpy as jnp
import numpy as np


def _cubic(distances: np.ndarray, a: float) -> np.ndarray:
    """Keys's (1981) kernel."""
    x = np.abs(distances)
    near, far = ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4)
    return np.where(x <= 1, near, np.where(x < 2, far, 0))


def _weights(before: int, after: int, style: str) -> np.ndarray:
    """[after, before]. timm filters as Pillow does; Transformers samples, and repeats the edge."""
    centres = (np.arange(after)[:, None] + 0.5) * before / after - 0.5
    if style == "timm":
        weights = _cubic((np.arange(before) - centres) / max(before / after, 1), -0.5)
        return weights / weights.sum(axis=1, keepdims=True)
    places = np.arange(-2, before + 2)
    return _cubic(places - centres, -0.75) @ np.eye(before)[places.clip(0, before - 1)]


def resized_positions(grid: jax.Array, rows: int, columns: int, style: str) -> jax.Array:
    """Maps [G, G, D] to [rows, columns, D]."""
    if grid.shape[:2] == (rows, columns):
        return grid
    down, across = (jnp.float32(_weights(len(grid), side, style)) for side in (rows, columns))
    return jnp.einsum("rg,ch,ghd->rcd", down, across, grid, precision="highest")
