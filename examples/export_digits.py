"""Writes the bundled MNIST sample as the image folders of docs/your-images.md.

python examples/export_digits.py photos
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from cljax.data.sources import bundled

NAMES = ("zero", "one", "two", "three")
FOLDERS = {
    "january": ("train", (0, 1), 20),
    "february": ("train", (2, 3), 20),
    "check": ("test", (0, 1, 2, 3), 4),
}


def export(root: Path) -> None:
    with np.load(bundled("mnist_sample.npz")) as sample:
        for folder, (part, digits, count) in FOLDERS.items():
            for digit in digits:
                place = root / folder / NAMES[digit]
                place.mkdir(parents=True, exist_ok=True)
                for index, pixels in enumerate(
                    sample[f"x_{part}"][sample[f"y_{part}"] == digit][:count]
                ):
                    Image.fromarray(pixels).save(place / f"{index}.png")


if __name__ == "__main__":
    export(Path(sys.argv[1]))
