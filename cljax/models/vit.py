"""The vision transformer (Dosovitskiy et al., 2021), also in DINOv2's form, with timm's names."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from cljax.errors import UserError
from cljax.models.layers import dropout, fan_in_uniform
from cljax.models.positions import resized_positions

_small_normal = nn.initializers.normal(0.02)
_ADAPTER_SCALE = _ADAPTER_DROPOUT = 0.1
# XLA uses a CPU's bfloat16 units only for a product whose result is float32.
_dot = functools.partial(jax.lax.dot_general, preferred_element_type=jnp.float32)
_matmul = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)


def _dense(inputs: jax.Array, width: int, name: str, **options: Any) -> jax.Array:
    layer = nn.Dense(width, dtype=inputs.dtype, dot_general=_dot, name=name, **options)
    return layer(inputs).astype(inputs.dtype)


# This is a call of its own in a trace, so that it becomes one operator in ONNX.
@jax.jit
def _gelu(inputs: jax.Array) -> jax.Array:
    return nn.gelu(inputs, approximate=False)


def new_adapter(key: jax.Array, width: int, hidden: int) -> dict[str, jax.Array]:
    """Returns the weights of one block's adapter (Chen et al., 2022), which at first adds 0."""
    return {
        "down": fan_in_uniform(key, (width, hidden)),
        "down_bias": jnp.zeros(hidden),
        "up": jnp.zeros((hidden, width)),
        "up_bias": jnp.zeros(width),
    }


class Block(nn.Module):
    """Attention and an MLP, each after a LayerNorm and beside a skip connection."""

    heads: int
    hidden: int
    epsilon: float
    layer_scale: bool
    lora_rank: int

    @nn.compact
    def __call__(
        self, tokens: jax.Array, train: bool, kept: int | None, prefix: Any, adapter: Any
    ) -> jax.Array:
        """Maps [B, T, D] to the first `kept` tokens. See `ViT` for the last two."""
        width = tokens.shape[-1]
        attended = self._attend(self._norm(tokens, "norm1"), kept, prefix)
        tokens = tokens[:, :kept] + self._scaled(_dense(attended, width, "proj"), "ls1")
        hidden = _dense(self._norm(tokens, "norm2"), self.hidden, "fc1").astype(jnp.float32)
        hidden = _gelu(hidden).astype(tokens.dtype)
        branch = self._scaled(_dense(hidden, width, "fc2"), "ls2")
        if adapter is not None:
            adapter = jax.tree.map(lambda x: x.astype(tokens.dtype), adapter)
            hidden = nn.relu(tokens @ adapter["down"] + adapter["down_bias"])
            if train:
                hidden = dropout(hidden, _ADAPTER_DROPOUT, self.make_rng("dropout"))
            branch += _ADAPTER_SCALE * (hidden @ adapter["up"] + adapter["up_bias"])
        return tokens + branch

    @nn.nowrap
    def _attend(self, tokens: jax.Array, kept: int | None, prefix: Any) -> jax.Array:
        size, _, width = tokens.shape
        joined = _dense(tokens, 3 * width, "qkv")
        if self.lora_rank:
            low = _dense(tokens, self.lora_rank, "lora_down", use_bias=False)
            zeros = nn.initializers.zeros
            joined += _dense(low, 3 * width, "lora_up", use_bias=False, kernel_init=zeros)
        queries, keys, values = jnp.split(joined, 3, axis=-1)
        if prefix is not None:
            keys = jnp.concatenate([prefix[:, 0].astype(keys.dtype), keys], axis=1)
            values = jnp.concatenate([prefix[:, 1].astype(keys.dtype), values], axis=1)
        queries, keys, values = (
            each.reshape(size, -1, self.heads, width // self.heads).swapaxes(1, 2)
            for each in (queries[:, :kept] * (width // self.heads) ** -0.5, keys, values)
        )
        weights = nn.softmax(_matmul(queries, keys.swapaxes(2, 3))).astype(values.dtype)
        attended = _matmul(weights, values).astype(values.dtype)
        return attended.swapaxes(1, 2).reshape(size, -1, width)

    @nn.nowrap
    def _norm(self, tokens: jax.Array, name: str) -> jax.Array:
        return nn.LayerNorm(self.epsilon, tokens.dtype, use_fast_variance=False, name=name)(tokens)

    @nn.nowrap
    def _scaled(self, branch: jax.Array, name: str) -> jax.Array:
        if not self.layer_scale:
            return branch
        return branch * self.param(name, nn.initializers.ones, branch.shape[-1:]).astype(
            branch.dtype
        )


class ViT(nn.Module):
    """Maps images [B, H, W, C] of any size to the class token [B, D]. The defaults are ViT-tiny.

    Attributes:
      hidden: the MLPs' width.
      grid: the side of the learned grid of positions, which is resized to the images'.
      resizing: whose way of doing that to follow, `timm` or `transformers`.
      layer_scale: whether each branch has a learned scale, as in DINOv2.
      lora_rank: above 0, adds a product of this rank to each block's `qkv` (Hu et al., 2022).
      pools_patches: whether the mean of the patch tokens follows the class token, in [B, 2·D].
    """

    width: int = 192
    depth: int = 12
    heads: int = 3
    hidden: int = 768
    patch_size: int = 16
    grid: int = 14
    resizing: str = "timm"
    epsilon: float = 1e-6
    layer_scale: bool = False
    lora_rank: int = 0
    pools_patches: bool = False
    takes_fast_keys: ClassVar[bool] = True

    @property
    def feature_size(self) -> int:
        return 2 * self.width if self.pools_patches else self.width

    @nn.compact
    def __call__(
        self,
        images: jax.Array,
        mask: jax.Array | None,
        train: bool,
        prompts: jax.Array | None = None,
        prefixes: Mapping[int, jax.Array] | None = None,
        adapters: Mapping[str, Any] | None = None,
    ) -> jax.Array:
        """The last three change what a frozen network computes.

        Args:
          images: standardised.
          mask: unused, since no row sees another.
          train: whether adapters drop out.
          prompts: [B, L, D], put before the tokens. Their mean output is then returned.
          prefixes: [B, 2, L, D] by block, put before its attention's keys and values.
          adapters: from `new_adapter`, by the name of their block.
        """
        tokens = self._embedded(images)
        kept = 1 if prompts is None else prompts.shape[1]
        if prompts is not None:
            tokens = jnp.concatenate([prompts.astype(tokens.dtype), tokens], axis=1)
        for index in range(self.depth):
            shape = self.heads, self.hidden, self.epsilon, self.layer_scale, self.lora_rank
            block = Block(*shape, name=f"blocks_{index}")
            additions = (prefixes or {}).get(index), (adapters or {}).get(f"blocks_{index}")
            # The last block computes only the tokens that are read.
            is_cut = index == self.depth - 1 and not self.pools_patches
            tokens = block(tokens, train, kept if is_cut else None, *additions)
        norm = nn.LayerNorm(self.epsilon, tokens.dtype, use_fast_variance=False, name="norm")
        tokens = norm(tokens)
        features = tokens[:, :kept].mean(axis=1)
        if self.pools_patches:
            return jnp.concatenate([features, tokens[:, kept:].mean(axis=1)], axis=1)
        return features

    @nn.nowrap
    def _embedded(self, images: jax.Array) -> jax.Array:
        (size, height, width, _), side = images.shape, self.patch_size
        rows, columns = height // side, width // side
        if not rows * columns:
            raise UserError(
                f"Images of {width}×{height} are smaller than the ViT's patches of {side} pixels. "
                "Raise data.image_size."
            )
        patches = images[:, : rows * side, : columns * side].reshape(size, rows, side, columns, -1)
        patches = patches.swapaxes(2, 3).reshape(size, rows * columns, -1)
        first = self.param("cls_token", _small_normal, (1, 1, self.width))
        positions = self.param("pos_embed", _small_normal, (1, 1 + self.grid**2, self.width))
        grid = positions[0, 1:].reshape(self.grid, self.grid, -1)
        grid = resized_positions(grid, rows, columns, self.resizing).reshape(rows * columns, -1)
        tokens = _dense(patches, self.width, "patch_embed") + grid.astype(images.dtype)
        first = jnp.tile(first + positions[:, :1], (size, 1, 1)).astype(images.dtype)
        return jnp.concatenate([first, tokens], axis=1)
