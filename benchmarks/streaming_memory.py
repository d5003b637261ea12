"""Compares the peak memory of a streamed run with that of one on ten times the images.

python -m benchmarks.streaming_memory
"""

import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import measure

SIDE, CLASSES, FEWER = 224, 4, 1000


def write_folders(root: Path, count: int) -> None:
    """Small files that decode to large arrays: 150 kB each."""
    random = np.random.default_rng(0)
    for index in range(count):
        folder = root / str(index % CLASSES)
        folder.mkdir(parents=True, exist_ok=True)
        colour = tuple(random.integers(0, 256, 3).tolist())
        Image.new("RGB", (8, 8), colour).save(folder / f"{index}.png")


def main() -> None:
    peaks = []
    for count in (FEWER, 10 * FEWER):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["CLJAX_CACHE_DIR"] = scratch
            write_folders(Path(scratch, "images"), count)
            fields = {
                "data.source": Path(scratch, "images"),
                "data.image_size": SIDE,
                "model.name": "mlp",
                "model.hidden": 8,
                "train.epochs": 1,
                "train.learning_rate": 1e-4,
                "run.eval_batch_size": 32,
                "run.resident_mb": 0,
            }
            flags = [f"--config.{path}={value}" for path, value in fields.items()]
            run = measure("train", "--config=er:images", f"--workdir={scratch}/run", *flags)
        print(f"{count} images, {count * SIDE**2 * 3 / 1e6:.0f} MB decoded: {run}")
        peaks.append(run.peak_mb)
    print(f"Ratio of peak memory: {peaks[1] / peaks[0]:.2f}")


if __name__ == "__main__":
    main()
