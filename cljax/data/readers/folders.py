"""A folder for each class."""

import logging
import os
from collections.abc import Collection
from pathlib import Path

from cljax.data.readers import Source, Split, check_class_count, clean_label, files_split
from cljax.errors import UserError

# HEIC is listed although Pillow cannot read it, so that such photos are named, not passed over.
_IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".avif", ".heic", ".heif"),
}
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}
_HELD_OUT_FOLDERS = ("test", "val", "valid", "validation")

logger = logging.getLogger(__name__)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS


def _is_image(name: str) -> bool:
    return _is_visible(name) and Path(name).suffix.lower() in _IMAGE_SUFFIXES


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _is_visible(path.name) and path.is_dir())


def find_images(folder: Path) -> list[Path]:
    """Returns the image files at any depth, in order, without hidden and stray files."""
    images, visited = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = [] if real in visited else sorted(filter(_is_visible, folders))
        if real not in visited:  # links may form a loop
            images += [Path(parent, name) for name in sorted(files) if _is_image(name)]
        visited.add(real)
    return images


def read_folders(root: Path, classes: Collection[str] = ()) -> Source:
    """Reads `root/CLASS/...`, or `root/train/CLASS/...` beside `root/test` or `root/val`.

    With `classes`, no other folder is opened.
    """
    parts = {folder.name.lower(): folder for folder in _subfolders(root)}
    # A class may be called `train` too, but then its folder holds images and no class folders.
    if "train" not in parts or not _subfolders(parts["train"]):
        return Source(_split(root, classes))
    held_out = [parts[name] for name in _HELD_OUT_FOLDERS if name in parts]
    if not held_out and len(parts) > 1:
        return Source(_split(root, classes))
    labelled = [folder for folder in held_out if _subfolders(folder)]
    return Source(
        _split(parts["train"], classes), _split(labelled[0], classes) if labelled else None
    )


def _split(root: Path, classes: Collection[str]) -> Split:
    folders = [
        path for path in _subfolders(root) if not classes or clean_label(path.name) in classes
    ]
    check_class_count(len(folders), str(root))
    labelled, empty = [], []
    for folder in folders:
        images = find_images(folder)
        labelled += [(path, clean_label(folder.name)) for path in images]
        empty += [] if images else [folder.name]
    if not labelled:
        raise UserError(
            f"{root} has no images in class folders. "
            f"Give each class a folder of its own, such as {root / 'cat' / '1.jpg'}."
        )
    if empty:
        logger.warning("Folders without images are not classes: %s.", ", ".join(empty[:10]))
    if loose := [path.name for path in root.iterdir() if _is_image(path.name) and path.is_file()]:
        logger.warning(
            "%d images lie in no class folder and are left out: %s", len(loose), loose[0]
        )
    return files_split(str(root), labelled)
