"""Layers whose stock versions are slow on a CPU."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from cljax.backends.keys import hashed_bits
from cljax.backends.winograd import winograd_conv

# PyTorch's default for weights, with which both papers trained.
fan_in_uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def patches(images: jax.Array, size: Sequence[int], strides: Sequence[int]) -> jax.Array:
    """Cuts [B, H, W, C] into windows [B, H', W', size[0]·size[1]·C], ordered as an HWIO kernel."""
    rows, columns = images.shape[1] - size[0] + 1, images.shape[2] - size[1] + 1
    shifted = [
        jax.lax.slice(
            images,
            (0, top, left, 0),
            (images.shape[0], top + rows, left + columns, images.shape[3]),
            (1, *strides, 1),
        )
        for top in range(size[0])
        for left in range(size[1])
    ]
    return jnp.concatenate(shifted, axis=-1)


def _suits_winograd(images: jax.Array, kernel: jax.Array, strides: Sequence[int]) -> bool:
    """With few channels the transforms cost more than they save, and bfloat16 is too coarse."""
    is_plain = kernel.shape[:2] == (3, 3) and tuple(strides) == (1, 1)
    return is_plain and kernel.shape[2] >= 16 and images.dtype == jnp.float32


def conv_as_matmul(
    images: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Any, **_: Any
) -> jax.Array:
    """A plain NHWC/HWIO convolution, without groups or dilation, as matrix products."""
    if _suits_winograd(images, kernel, strides):
        return winograd_conv(images, kernel, [(0, 0)] * 2 if padding == "VALID" else padding)
    if padding != "VALID":
        widths = [(before, after, 0) for before, after in ((0, 0), *padding, (0, 0))]
        images = jax.lax.pad(images, jnp.zeros((), images.dtype), widths)
    windows = patches(images, kernel.shape[:2], strides)
    product = windows.reshape(-1, windows.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return product.reshape(*windows.shape[:3], -1)


def conv_with_matmul_gradient(
    images: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Any, **options: Any
) -> jax.Array:
    """XLA's own convolution, which needs less memory, with the gradient of `conv_as_matmul`."""

    @jax.custom_jvp
    def convolve(images: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(images, kernel, strides, padding, **options)

    @convolve.defjvp
    def _(inputs: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]) -> Any:
        as_matmul = functools.partial(conv_as_matmul, strides=strides, padding=padding)
        return jax.jvp(as_matmul, inputs, tangents)

    return convolve(images, kernel)


def conv(features: int, size: int, **options: Any) -> nn.Conv:
    """Returns an `nn.Conv` whose gradient is fast inside a compiled loop.

    There XLA's CPU backend runs a convolution's gradient about a hundred times slower than
    outside, while matrix products keep their speed.
    """
    operation = conv_with_matmul_gradient if jax.default_backend() == "cpu" else None
    return nn.Conv(features, (size, size), conv_general_dilated=operation, **options)


def batch_norm(inputs: jax.Array, mask: jax.Array | None, train: bool, name: str) -> jax.Array:
    """BatchNorm with PyTorch's constants, whose statistics leave out the masked rows."""
    if mask is not None:
        mask = mask.reshape(-1, *(1,) * (inputs.ndim - 1))
    layer = nn.BatchNorm(not train, momentum=0.9, epsilon=1e-5, dtype=inputs.dtype, name=name)
    return layer(inputs, mask=mask)


def dropout(inputs: jax.Array, rate: float, key: jax.Array) -> jax.Array:
    """Inverted dropout, with cheap bits for any kind of key."""
    bits = hashed_bits(key, jnp.arange(inputs.size, dtype=jnp.uint32).reshape(inputs.shape))
    return jnp.where(bits >= jnp.uint32(rate * 2**32), inputs * (1 / (1 - rate)), 0)


def relu_pool(
    maps: jax.Array, window: int, dropout_rate: float = 0.0, key: jax.Array | None = None
) -> jax.Array:
    """ReLU, dropout if there is a `key`, and max-pooling of [B, H, W, C] over disjoint windows.

    The first of tied maxima gets the gradient. A dropped value is never a positive maximum, so the
    backward pass needs no dropout mask, which makes the three layers twice as fast together.
    """
    size, height, width, channels = maps.shape
    tall, wide = min(window, height), min(window, width)
    rows, columns = height // tall, width // wide
    windows = maps[:, : rows * tall, : columns * wide]
    windows = windows.reshape(size, rows, tall, columns, wide, channels)
    values = jax.lax.stop_gradient(windows)
    if key is None:
        return _positive_max(windows, values, 1.0)
    values = dropout(values, dropout_rate, key)
    return _positive_max(windows, values, 1 / (1 - dropout_rate))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _positive_max(windows: jax.Array, values: jax.Array, slope: float) -> jax.Array:
    """Pools `values`, of which each is `slope` times its entry in `windows`, or zero."""
    return nn.relu(values.max(axis=(2, 4)))


@_positive_max.defjvp
def _positive_max_jvp(slope: float, inputs: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Finds each maximum and its place in one pass, with the place in the value's lowest bits.

    Looking for `values == maxima` would lose gradients: XLA may compute the values twice, and
    round them differently.
    """
    _, values = inputs
    _, _, tall, _, wide, _ = values.shape
    places = jnp.arange(tall * wide, dtype=jnp.int32)[::-1].reshape(tall, 1, wide, 1)
    low_bits = 2 ** (places.size - 1).bit_length() - 1
    marked = (values.astype(jnp.float32).view(jnp.int32) & ~low_bits | places).view(jnp.float32)
    best = marked.max(axis=(2, 4)).view(jnp.int32)  # XLA reduces floats far faster than integers
    maxima = nn.relu((best & ~low_bits).view(jnp.float32))
    is_winner = (best & low_bits)[:, :, None, :, None] == places
    tangent = jnp.where(is_winner, tangents[0], 0).sum(axis=(2, 4))
    return maxima.astype(values.dtype), jnp.where(maxima > 0, slope * tangent, 0)
