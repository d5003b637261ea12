"""Images as a Python program has them: paths, bytes, open files, Pillow's images and arrays."""

import dataclasses
import io
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from cljax.data.cache import SKIP_HINT, decode_all
from cljax.data.images import ImageFormat, UnreadableImage, check_header
from cljax.data.readers import Item, Split, check_class_count, label_name
from cljax.data.readers.folders import find_images
from cljax.data.readers.npz import as_pixels, channels_last
from cljax.data.sources import reading
from cljax.data.tasks import DataSpec
from cljax.data.tones import usual_white
from cljax.errors import UserError

# One image or folder, an array [N, H, W(, C)], or any number of images of any sizes.
Images = Any
_IMAGES_AT_ONCE = 64

logger = logging.getLogger(__name__)


def format_of(spec: DataSpec, value_range: Sequence[float] = ()) -> ImageFormat:
    return dataclasses.replace(spec.image_format, value_range=(*value_range,) or spec.value_range)


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def one_by_one(images: Images) -> list[Any]:
    """An array of three axes is one image if its last is short enough to be the channels."""
    if (
        is_path(images)
        or isinstance(images, bytes | bytearray | Image.Image)
        or hasattr(images, "read")
    ):
        return [images]
    if getattr(images, "ndim", 0) > 1:
        array = np.asarray(images)
        is_one = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] <= 4)
        return [array] if is_one else list(array)
    if not isinstance(images, Iterable):
        raise UserError(f"The images are a {type(images).__name__}. Give paths, images or arrays.")
    return list(images)


def _content(image: Any, origin: str) -> Path | bytes | np.ndarray:
    if is_path(image):
        return Path(image)
    if isinstance(image, Image.Image):  # as a file, it keeps its orientation and its profile
        kind = "TIFF" if image.mode in ("CMYK", "F", "I", "YCbCr") else "PNG"
        about = {"exif": image.getexif(), "icc_profile": image.info.get("icc_profile")}
        with reading(f"the image {origin}"):
            image.save(file := io.BytesIO(), kind, compress_level=0, **about)
        return file.getvalue()
    if isinstance(image, io.TextIOBase):
        raise UserError(f"The file of image {origin} is open as text. Open it with 'rb'.")
    if isinstance(image, bytes | bytearray) or hasattr(image, "read"):
        return bytes(image.read() if hasattr(image, "read") else image)
    array = np.asarray(image if hasattr(image, "shape") else ())
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "buif":
        raise UserError(
            f"Image {origin} is a {type(image).__name__}{getattr(image, 'shape', '')}. Give a "
            "path, bytes, an open file, a PIL image, or an array [H, W] or [H, W, C]."
        )
    with reading(f"the array {origin}"):
        return channels_last(array[None])[0]


def as_items(images: Images, wanted: ImageFormat, skip_unreadable: bool) -> list[Item]:
    """Folders are searched at any depth. What has no path is named by its index."""
    if getattr(images, "ndim", 0) > 1 and not wanted.value_range:  # one scale for all of an array
        with reading("the array"):
            images = one_by_one(images)
            images = list(as_pixels(np.stack(images))) if images else []
    items = []
    for index, image in enumerate(one_by_one(images)):
        content = _content(image, str(index))
        if isinstance(content, np.ndarray) and not wanted.value_range:
            content = as_pixels(content[None])[0]
        if not isinstance(content, Path):
            items.append(Item(str(index), content, ""))
            continue
        if not content.exists():
            raise UserError(f"There is no file or folder {content}. Check the path.")
        files = find_images(content, skip_unreadable) if content.is_dir() else [content]
        if not files:
            raise UserError(f"There is no image in {content}. Check the path.")
        items += [Item(str(file), file, "") for file in files]
    return items


def as_split(images: Images, labels: Any, name: str) -> Split:
    """Returns labelled images from memory as a source, with their places in `name` as origins."""
    images, labels = one_by_one(images), labels.tolist() if hasattr(labels, "tolist") else labels
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        labels = [labels] * len(images)
    if len(labels := list(labels)) != len(images) or not images:
        raise UserError(f"There are {len(images)} images and {len(labels)} labels. Give one each.")
    contents = [_content(image, str(index)) for index, image in enumerate(images)]
    white = max(
        (usual_white(x) for x in contents if isinstance(x, np.ndarray) and x.dtype != np.uint8),
        default=0,
    )
    items = []
    for index, (content, label) in enumerate(zip(contents, labels, strict=True)):
        label = label.item() if getattr(label, "size", 0) == 1 else label
        if (
            not isinstance(label, str | bytes | int | float)
            or label != label
            or not label_name(label, ())
        ):
            raise UserError(f"The label of image {index} is {label!r}. Give text or a number.")
        origin = str(content) if isinstance(content, Path) else f"{name}, image {index + 1}"
        items.append(Item(origin, content, label_name(label, ()), white))
    check_class_count(len({item.label for item in items}), "The data")
    return Split(name, [], lambda: items)


def decoded_batches(
    items: Sequence[Item], wanted: ImageFormat, skip_unreadable: bool, shows_progress: bool = True
) -> Iterator[tuple[Sequence[Item], np.ndarray]]:
    """Yields a few items at a time, with their pixels."""
    skipped: list[str] = []
    try:
        for item in () if skip_unreadable else items:
            check_header(item)
        remaining = decode_all(
            tqdm(
                items,
                "Reading",
                unit=" images",
                leave=False,
                disable=None if shows_progress else True,
            ),
            wanted,
            skipped if skip_unreadable else None,
        )
        while batch := list(itertools.islice(remaining, _IMAGES_AT_ONCE)):
            yield [item for item, _ in batch], np.stack([pixels for _, pixels in batch])
    except UnreadableImage as error:
        raise UnreadableImage(f"{error}\n{SKIP_HINT}") from error
    for message in skipped:
        logger.warning("%s Skipped.", message)
