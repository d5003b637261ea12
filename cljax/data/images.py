"""Turns an image, as people save it, into pixels of one size."""

import dataclasses
import io
import statistics
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cljax.data.readers import Item
from cljax.errors import UserError, first_line

MAX_PIXELS = 80_000_000
# Without `data.image_size`: the largest side that is kept, and the side for mixed sizes.
_LARGEST_KEPT_SIDE, _MIXED_SIDE = 224, 64
_SMALL_SIDE = 96
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)

# MAX_PIXELS is below the size at which Pillow warns, and has its own message.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(UserError):
    """An image that is missing, damaged or too large."""


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """The pixels that a network takes. A zero is yet to be chosen by `choose_format`.

    Attributes:
      crop: the share of the largest central box that is kept, along each side.
      side_for_small: if set, the side to use instead when most images are under 96 pixels.
    """

    height: int = 0
    width: int = 0
    channels: int = 0
    crop: float = 1.0
    side_for_small: int = 0

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels


def _open(item: Item) -> Image.Image:
    """Reads no more than the header."""
    content = item.content
    if isinstance(content, np.ndarray):
        return Image.fromarray(content[..., 0] if content.shape[2:] == (1,) else content)
    image = Image.open(content if isinstance(content, Path) else io.BytesIO(content))
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ValueError(f"{image.width}×{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    return image


def _unreadable(item: Item, error: Exception) -> UnreadableImage:
    cause = first_line(error)
    if isinstance(error, Image.UnidentifiedImageError):
        cause = "it is not in a known image format"
    elif isinstance(error, Image.DecompressionBombError):
        cause = f"it is over the limit of {MAX_PIXELS:,} pixels"
    elif isinstance(error, OSError) and error.strerror:
        cause = error.strerror
    return UnreadableImage(f"Cannot read the image {item.origin}: {cause}.")


def check_header(item: Item) -> None:
    """Raises `UnreadableImage` for what can be told without decoding."""
    try:
        _open(item).close()
    except _DECODE_ERRORS as error:
        raise _unreadable(item, error) from error


def choose_format(items: Iterable[Item], wanted: ImageFormat) -> ImageFormat:
    """Fills in the zeros of `wanted` from the images' headers."""
    if all(wanted.shape) and not wanted.side_for_small:
        return wanted
    sizes, has_colour = [], False
    for item in items:
        try:
            with _open(item) as image:
                sizes.append((image.height, image.width))
                has_colour |= image.mode not in ("1", "L", "LA", "I", "F", "I;16", "I;16B")
        except _DECODE_ERRORS:
            continue  # decoding will name it
    sizes = sizes or [(1, 1)]
    (height, width), typical_side = sizes[0], statistics.median_low(map(min, sizes))
    if wanted.side_for_small and typical_side < _SMALL_SIDE:
        return ImageFormat(
            wanted.side_for_small, wanted.side_for_small, wanted.channels, wanted.crop
        )
    if len(set(sizes)) > 1 or max(height, width) > _LARGEST_KEPT_SIDE:
        height = width = min(typical_side, _MIXED_SIDE)
    return ImageFormat(
        wanted.height or height,
        wanted.width or width,
        wanted.channels or (3 if has_colour else 1),
        wanted.crop,
    )


def decode(item: Item, target: ImageFormat) -> np.ndarray:
    """Returns uint8 pixels of `target.shape`: upright, opaque, scaled and cropped in the centre."""
    content = item.content
    if isinstance(content, np.ndarray) and content.dtype == np.uint8 and target.crop == 1:
        pixels = content if content.ndim == 3 else content[..., None]
        if pixels.shape == target.shape:
            return pixels
    try:
        with _open(item) as image:
            upright = _opaque_8_bit(ImageOps.exif_transpose(image))
            fitted = _fit(upright.convert("RGB" if target.channels == 3 else "L"), target)
    except _DECODE_ERRORS as error:
        raise _unreadable(item, error) from error
    return np.asarray(fitted).reshape(target.shape)


def _opaque_8_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these at 255
        values = np.asarray(image, np.float32)
        scale = 1 / 257 if image.mode != "F" else 255 if values.max() <= 1 else 1
        return Image.fromarray(np.clip(np.round(values * scale), 0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _fit(image: Image.Image, target: ImageFormat) -> Image.Image:
    """Scales and crops as timm does, but never builds the parts that the crop would drop."""
    scale = max(target.width / image.width, target.height / image.height) / target.crop

    def kept(side: int, wanted: int) -> tuple[float, float]:
        scaled = int(side * scale + 1e-6)
        start = round((scaled - wanted) / 2)
        return start * side / scaled, (start + wanted) * side / scaled

    (left, right), (top, bottom) = (
        kept(image.width, target.width),
        kept(image.height, target.height),
    )
    size = target.width, target.height
    return image.resize(size, Image.Resampling.BICUBIC, (left, top, right, bottom))
