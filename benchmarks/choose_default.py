"""Scores backbones and heads for `cljax learn` on validation data. It reads no test image.

    python -m benchmarks.choose_default GroceryStoreDataset/dataset

Grocery Store has its own validation photos. Of CIFAR-100's training images, each class gives its
first 15 to learn and the next 10 to score.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import cljax
from benchmarks.learn_folders import first_images, save
from cljax.data.sources import open_source

DINO = {"model.pretrained": "facebook/dinov2-small"}
CANDIDATES: list[tuple[str, dict[str, Any]]] = [
    ("analytic", DINO),
    ("analytic", DINO | {"method.head": "ridge"}),
    ("analytic", DINO | {"method.head": "means"}),
    ("ranpac", DINO | {"method.adapter_width": 0}),
    ("fecam", DINO),
    ("analytic", {"model.pretrained": "timm/resnet18.a1_in1k"}),
    ("analytic", {"model.pretrained": "timm/resnet50.a1_in1k"}),
]


def main(grocery: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        cifar = Path(scratch, "cifar100")
        for _, path, image in first_images(open_source("cifar100").train, 25):
            save(image, cifar / ("train" if int(path.stem) <= 15 else "val") / path)
        for number, (method, fields) in enumerate(CANDIDATES):
            for root in (grocery, cifar):
                folder = Path(scratch, f"{root.name}{number}")
                model = cljax.learn(
                    folder, root / "train", method, overrides=fields, classes="leaf"
                )
                accuracy = model.evaluate(root / "val", classes="leaf").accuracy
                print(f"{root.name}: {accuracy:.2f} with {method} {fields}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
