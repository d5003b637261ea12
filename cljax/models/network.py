"""A backbone with named heads, and pure functions that initialise and apply it."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from cljax.core import PyTree

Outputs = dict[str, jax.Array]


class Network(nn.Module):
    """Maps images in [0, 1] to the backbone's `features` and to the outputs of the named heads.

    A backbone or a head is any module called as `(inputs, mask, train)`. Parameters are float32,
    layers compute in `dtype`, and outputs are float32 again.
    """

    backbone: nn.Module
    heads: dict[str, nn.Module]
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    dtype: Any = jnp.float32

    def standardize(self, images: jax.Array) -> jax.Array:
        return ((images - jnp.array(self.mean)) / jnp.array(self.std)).astype(self.dtype)

    def __call__(
        self,
        images: jax.Array,
        heads: Sequence[str],
        mask: jax.Array | None,
        train: bool,
        **backbone_options: Any,
    ) -> Outputs:
        features = self.backbone(self.standardize(images), mask, train, **backbone_options)
        outputs = {name: self.heads[name](features, mask, train) for name in heads}
        return jax.tree.map(lambda x: x.astype(jnp.float32), outputs | {"features": features})


def with_heads(network: Network, **heads: nn.Module) -> Network:
    """Adds heads. The initial weights of the other layers do not change."""
    return network.clone(heads={**network.heads, **heads})


def init_network(
    network: Network, key: jax.Array, image_shape: Sequence[int]
) -> tuple[PyTree, PyTree]:
    """Returns the parameters and the batch statistics."""
    variables = network.init(key, jnp.zeros((1, *image_shape)), tuple(network.heads), None, False)
    return variables.get("params", {}), variables.get("batch_stats", {})


def train_forward(
    network: Network,
    params: PyTree,
    batch_stats: PyTree,
    images: jax.Array,
    mask: jax.Array,
    key: jax.Array,
    heads: Sequence[str] = ("class",),
    **backbone_options: Any,
) -> tuple[Outputs, PyTree]:
    """Applies the network in training mode. Returns its outputs and the new batch statistics."""
    outputs, updated = network.apply(
        {"params": params, "batch_stats": batch_stats},
        images,
        heads,
        mask,
        True,
        rngs={"dropout": key},
        mutable=["batch_stats"],
        **backbone_options,
    )
    return outputs, updated["batch_stats"]


def eval_forward(
    network: Network,
    params: PyTree,
    batch_stats: PyTree,
    images: jax.Array,
    heads: Sequence[str] = ("class",),
    **backbone_options: Any,
) -> Outputs:
    """Applies the network with running statistics and without dropout."""
    variables = {"params": params, "batch_stats": batch_stats}
    outputs: Any = network.apply(variables, images, heads, None, False, **backbone_options)
    return outputs


def apply_heads(
    network: Network, params: PyTree, features: jax.Array, heads: Sequence[str]
) -> Outputs:
    """Applies heads without BatchNorm to features [B, D] that come from no image."""

    def apply(bound: Network) -> Outputs:
        inputs = features.astype(bound.dtype)
        return {name: bound.heads[name](inputs, None, False).astype(jnp.float32) for name in heads}

    outputs: Any = network.apply({"params": params}, method=apply)
    return outputs
