"""A worker that times one more photo on a loaded model."""

import time
from typing import Any

from PIL import Image

import cljax
from benchmarks.speed.work import serve


def one_more(model: str, photo: str, label: str, repeats: int) -> dict[str, Any]:
    """Learns turned copies of the photo, which are new to the model, and takes each one back."""
    loaded, seconds, processor_seconds = cljax.load(model), [], []
    for angle in range(1, repeats + 2):
        image = Image.open(photo).rotate(angle)
        began = time.perf_counter(), time.process_time()
        loaded.learn(image, label)
        seconds.append(time.perf_counter() - began[0])
        processor_seconds.append(time.process_time() - began[1])
        loaded.undo()
    return {"seconds": seconds[1:], "processor_seconds": processor_seconds[1:]}


if __name__ == "__main__":
    serve(one_more)
