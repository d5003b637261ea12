"""Teaches a new model many classes of one image each, and then one more image.

    python -m benchmarks.many_classes 1000 5000

The first call is mostly the backbone's time, and the second is the head's.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import measure


def write_noise(folder: Path, classes: int, seed: int) -> Path:
    random = np.random.default_rng(seed)
    for label in range(classes):
        (folder / str(label)).mkdir(parents=True)
        pixels = random.integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(folder / str(label) / "0.png")
    return folder


def main() -> None:
    for classes in map(int, sys.argv[1:] or (1000, 5000)):
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch)
            first = measure("learn", root / "model", write_noise(root / "all", classes, 0))
            second = measure("learn", root / "model", write_noise(root / "one", 1, 1))
            print(f"{classes} classes: {first}; one more image: {second}", flush=True)


if __name__ == "__main__":
    main()
