"""The online ResNet, with the new and the replayed images in passes of their own.

BatchNorm then sees them apart, as in the code of Caccia et al. (2022). cljax makes one pass.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from cljax.models.resnet import ResNet

_BATCH = 10


class TwoPasses(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array, mask: jax.Array | None, train: bool) -> jax.Array:
        network = ResNet(width=20)
        if mask is None or len(images) != 2 * _BATCH:
            return network(images, mask, train)
        new, old = jnp.split(mask, 2)
        old |= ~old.any()  # in the first step the buffer is empty, and its rows add no loss
        parts = network(images[:_BATCH], new, train), network(images[_BATCH:], old, train)
        return jnp.concatenate(parts)
