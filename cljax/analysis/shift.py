"""Accuracy under horizontal, vertical and diagonal translation."""

import numpy as np

from cljax.analysis.result import Plot, Request, Result, Unsuited
from cljax.analysis.subject import Subject, sample
from cljax.backends.randomness import generator
from cljax.data.examples import Examples

DIRECTIONS = {"Horizontal": (0, 1), "Vertical": (1, 0), "Diagonal": (1, 1)}
_STEPS, _STEPS_PER_SIDE = 4, 32


def translate(images: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Moves each of `images` [N, H, W, C] down and right by its `offsets` [N, 2], over black."""
    _, height, width, _ = images.shape
    margin = np.abs(offsets).max()
    padded = np.pad(images, ((0, 0), (margin, margin), (margin, margin), (0, 0)))
    return np.stack(
        [
            image[top : top + height, left : left + width]
            for image, (top, left) in zip(padded, margin - offsets, strict=True)
        ]
    )


def analyze(subject: Subject, request: Request) -> Result:
    if subject.config.scenario.kind == "permuted":
        raise Unsuited("permuted pixels have no neighbours to move to.")
    examples = sample(subject.test, request.images)
    images, labels = examples.images(), examples.labels
    step = max(round(min(examples.image_shape[:2]) / _STEPS_PER_SIDE), 1)
    distances = [step * count for count in range(1, _STEPS + 1)]
    signs = generator(0, "shift").choice((-1, 1), (len(images), 2))

    def accuracy_at(direction: tuple[int, int], distance: int) -> float:
        moved = translate(images, distance * signs * direction)
        return subject.accuracy(Examples.from_arrays(moved, labels))

    clean = subject.accuracy(Examples.from_arrays(images, labels))
    series = {
        name: [clean, *(accuracy_at(direction, distance) for distance in distances)]
        for name, direction in DIRECTIONS.items()
    }
    drops = {f"{name} drop": clean - float(np.mean(row[1:])) for name, row in series.items()}
    return Result(
        title="Accuracy under translation",
        note=f"Each {subject.scored_on} image is moved one way or the other, over black. A drop is "
        "the accuracy lost, in percentage points, averaged over the distances.",
        settings={"pixels": distances, "images": len(images), "scored_on": subject.scored_on},
        summary={"Accuracy without shift": clean} | drops,
        plot=Plot("line", "Shift (pixels)", "Accuracy (%)", [0, *distances], series),
    )
