"""The small convolutional network of the OWM and S²C²IL papers."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from cljax.models.backbone import Backbone
from cljax.models.layers import conv, dropout, relu_pool
from cljax.models.smoothing import gaussian_blur

# The last block pools down to about this side. That bounds the first dense layer's input, and so
# the size of OWM's projector for it.
_FINAL_SIDE = 4
xavier_normal = nn.initializers.variance_scaling(1, "fan_avg", "normal")


class ConvBlock(nn.Module):
    """Replication padding, convolution, ReLU, dropout, an optional blur, and max-pooling."""

    width: int
    kernel_size: int
    dropout_rate: float
    use_bias: bool = False
    is_last: bool = False
    kernel_init: nn.initializers.Initializer = xavier_normal

    @nn.compact
    def __call__(self, maps: jax.Array, train: bool, sigma: jax.Array | None = None) -> jax.Array:
        maps = jnp.pad(maps, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="edge")
        sides = [side - self.kernel_size + 1 for side in maps.shape[1:3]]
        window = max(min(sides) // _FINAL_SIDE, 2) if self.is_last else 2
        # Without a blur, negative padding skips the rows and columns that pooling would discard.
        unused = [side % min(window, side) if sigma is None else 0 for side in sides]
        maps = conv(
            self.width,
            self.kernel_size,
            padding=[(0, -count) for count in unused],
            use_bias=self.use_bias,
            kernel_init=self.kernel_init,
            dtype=maps.dtype,
            name="conv",
        )(maps)
        key = self.make_rng("dropout") if train and self.dropout_rate else None
        if sigma is None:
            return relu_pool(maps, window, self.dropout_rate, key)
        maps = maps if key is None else dropout(maps, self.dropout_rate, key)
        return relu_pool(gaussian_blur(nn.relu(maps), sigma), window)


class ConvNet(Backbone):
    """Maps images [B, H, W, C] through the blocks and the dense layers to features.

    Given `sigma`, a Gaussian of that standard deviation blurs the last block's maps before pooling.
    """

    channels: tuple[int, ...] = (64, 128, 256)
    hidden: tuple[int, ...] = (1000, 1000)
    kernel_size: int = 2
    dropout_rate: float = 0.2
    use_bias: bool = False
    kernel_init: nn.initializers.Initializer = xavier_normal
    head_init: ClassVar[Any] = xavier_normal
    takes_fast_keys: ClassVar[bool] = True

    @nn.nowrap
    def next_block(self) -> ConvBlock:
        """Returns the block that would follow the last one."""
        options = self.kernel_size, self.dropout_rate, self.use_bias
        return ConvBlock(2 * self.channels[-1], *options, kernel_init=self.kernel_init)

    @nn.compact
    def __call__(
        self, images: jax.Array, mask: jax.Array | None, train: bool, sigma: jax.Array | None = None
    ) -> jax.Array:
        maps = images
        for index, width in enumerate(self.channels):
            is_last = index == len(self.channels) - 1
            block = ConvBlock(
                width,
                self.kernel_size,
                self.dropout_rate,
                self.use_bias,
                is_last,
                self.kernel_init,
                name=f"block{index}",
            )
            maps = block(maps, train, sigma if is_last else None)
        features = maps.reshape(len(maps), -1)
        for index, width in enumerate(self.hidden):
            layer = nn.Dense(
                width,
                use_bias=self.use_bias,
                kernel_init=xavier_normal,
                dtype=features.dtype,
                name=f"dense{index}",
            )
            features = nn.relu(layer(features))
        return features
