"""Turns an image, as people save it, into pixels of one size."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Iterable

import numpy as np
from PIL import Image

from cljax.data import tones
from cljax.data.image_files import MAX_PIXELS as MAX_PIXELS
from cljax.data.image_files import Picture, opened
from cljax.data.image_files import UnreadableImage as UnreadableImage
from cljax.data.readers import Item
from cljax.errors import UserError

# Without `data.image_size`: the largest side that is kept, and the side for mixed sizes.
_LARGEST_KEPT_SIDE, _MIXED_SIDE = 224, 64
_SMALL_SIDE = 96
# What EXIF's orientations from 2 to 8 ask for.
_TURNS = dict(enumerate((Image.Transpose(code) for code in (0, 3, 1, 5, 4, 6, 2)), start=2))


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """The pixels that a network takes. A zero is yet to be chosen by `choose_format`.

    Attributes:
      crop: the share of the largest central box that is kept, along each side.
      side_for_small: if set, the side to use instead when most images are under 96 pixels.
      interpolation: one of Pillow's filters, in lower case.
      value_range: the values of black and white in images of more than 8 bits.
      legacy_decoding: for models of version 0.1.0: applies no ICC profile and measures no range.
      framing: `timm` and `transformers` keep the shape, and round the crop's corner as those
        libraries do. `stretch` scales each side on its own.
    """

    height: int = 0
    width: int = 0
    channels: int = 0
    crop: float = 1.0
    side_for_small: int = 0
    interpolation: str = "bicubic"
    value_range: tuple[float, ...] = ()
    legacy_decoding: bool = False
    framing: str = "timm"

    def __post_init__(self) -> None:
        ends = tuple(map(float, self.value_range))
        if ends and not (len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf):
            raise UserError(f"The value range is {ends}. Give two numbers, the lower one first.")
        object.__setattr__(self, "value_range", ends)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels


def check_header(item: Item) -> None:
    """Raises `UnreadableImage` for what can be told without decoding."""
    with opened(item):
        pass


def choose_format(items: Iterable[Item], wanted: ImageFormat) -> ImageFormat:
    """Fills in the zeros of `wanted` from the images' headers, and its range from deep images."""
    needs_range = not wanted.value_range and not wanted.legacy_decoding
    if all(wanted.shape) and not wanted.side_for_small and not needs_range:
        return wanted
    sizes, has_colour, extremes, white = [], False, [], 0
    for item in items:
        with contextlib.suppress(UnreadableImage), opened(item) as picture:  # decoding names it
            width, height = picture.size
            if needs_range and picture.values:
                values, white = tones.without_alpha(picture.values()), item.white
                finite = values[np.isfinite(values)]
                extremes += [float(finite.min()), float(finite.max())] if finite.size else []
            # Only a size that may be kept needs its orientation, which can cost a decoding.
            may_be_kept = width != height and max(width, height) <= _LARGEST_KEPT_SIDE
            is_sideways = may_be_kept and picture.orientation() in (5, 6, 7, 8)
            sizes.append((width, height) if is_sideways else (height, width))
            has_colour |= picture.has_colour
    measured = tones.choose_range(min(extremes), max(extremes)) if extremes else ()
    # Arrays in [0, 1] or [0, 255] are 8-bit images in another type, and a model takes either.
    if measured and not (white in (1, 255) and measured == (0, white)):
        wanted = dataclasses.replace(wanted, value_range=measured)
    sizes = sizes or [(1, 1)]
    (height, width), typical_side = sizes[0], statistics.median_low(map(min, sizes))
    if len(set(sizes)) > 1 or max(height, width) > _LARGEST_KEPT_SIDE:
        height = width = min(typical_side, _MIXED_SIDE)
    small_side = wanted.side_for_small if typical_side < _SMALL_SIDE else 0
    return dataclasses.replace(
        wanted,
        height=small_side or wanted.height or height,
        width=small_side or wanted.width or width,
        channels=wanted.channels or (3 if has_colour else 1),
        side_for_small=0,
    )


def decode(item: Item, target: ImageFormat, lost: list[str] | None = None) -> np.ndarray:
    """Returns uint8 pixels of `target.shape`: upright, opaque, scaled and cropped in the centre.

    An image of which the value range leaves too little is noted in `lost`.
    """
    content = item.content
    if isinstance(content, np.ndarray) and content.dtype == np.uint8 and target.crop == 1:
        pixels = content if content.ndim == 3 else content[..., None]
        if pixels.shape == target.shape:
            return pixels
    with opened(item) as picture:
        image = _in_8_bits(picture, item, target, [] if lost is None else lost)
        image.load()
        image = tones.as_shown(image, None if target.legacy_decoding else picture.profile)
        if (turn := _TURNS.get(picture.orientation())) is not None:
            image = image.transpose(turn)
        fitted = _fit(image.convert("RGB" if target.channels == 3 else "L"), target)
    return np.asarray(fitted).reshape(target.shape)


def _in_8_bits(picture: Picture, item: Item, target: ImageFormat, lost: list[str]) -> Image.Image:
    if picture.values:
        values = picture.values()
        usual = item.white or (tones.usual_white(values) if values.dtype.kind == "f" else 65535)
        black, white = target.value_range or (0, usual)
        if tones.is_lost(values, black, white):
            lost.append(item.origin)
        if not picture.pixels or (black, white) != (0, 65535):  # else Pillow's high byte serves
            return Image.fromarray(tones.to_8_bit(values, black, white))
    assert picture.pixels
    return picture.pixels(math.ceil(max(target.shape) / target.crop))


def _fit(image: Image.Image, target: ImageFormat) -> Image.Image:
    """Scales and crops as the libraries do, but never builds the parts that the crop would drop."""
    scale = max(target.width / image.width, target.height / image.height) / target.crop

    def kept(side: int, wanted: int) -> tuple[float, float]:
        length = wanted / target.crop if target.framing == "stretch" else side * scale
        scaled = int(length + 1e-6)
        start = (
            (scaled - wanted) // 2
            if target.framing == "transformers"
            else round((scaled - wanted) / 2)
        )
        return start * side / scaled, (start + wanted) * side / scaled

    (left, right), (top, bottom) = (
        kept(image.width, target.width),
        kept(image.height, target.height),
    )
    size = target.width, target.height
    return image.resize(
        size, Image.Resampling[target.interpolation.upper()], (left, top, right, bottom)
    )
