"""The benchmarks: a data set and the way it is cut into tasks."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Benchmark:
    summary: str
    source: str
    kind: str
    num_tasks: int
    further: dict[str, Any] = dataclasses.field(default_factory=dict)

    def fields(self) -> dict[str, Any]:
        return {
            "data.source": self.source,
            "scenario.kind": self.kind,
            "scenario.num_tasks": self.num_tasks,
        } | self.further


BENCHMARKS: dict[str, Benchmark] = {
    "sample": Benchmark("the bundled MNIST sample; needs no network", "mnist_sample", "rotated", 5),
    "split_mnist": Benchmark("Class-IL, 5 tasks of 2 digits", "mnist", "split", 5),
    "disjoint_mnist": Benchmark("Class-IL, 10 tasks of 1 digit", "mnist", "split", 10),
    "rot_mnist": Benchmark("Domain-IL, 20 rotations", "mnist", "rotated", 20),
    "perm_mnist": Benchmark("Domain-IL, 20 pixel permutations", "mnist", "permuted", 20),
    "mnist360": Benchmark("General-IL, one stream of turning digits", "mnist", "mnist360", 1),
    "cifar10": Benchmark("Class-IL, 5 tasks of 2 classes", "cifar10", "split", 5),
    "cifar10_small": Benchmark("cifar10 with a narrow network, for CPUs", "cifar10", "split", 5),
    "svhn": Benchmark("Class-IL, 5 tasks of 2 digits", "svhn", "split", 5),
    "cifar100": Benchmark("Class-IL, 5 tasks of 20 classes", "cifar100", "split", 5),
    "stl10": Benchmark("Class-IL, 5 tasks of 2 classes, 96×96", "stl10", "split", 5),
    "tiny_imagenet": Benchmark(
        "Class-IL, 10 tasks of 20 classes, 64×64", "tiny_imagenet", "split", 10
    ),
    "imagenet100": Benchmark(
        "Class-IL, 10 tasks of 10 classes, 224×224, streamed from disk",
        "imagenet",
        "split",
        10,
        {"data.class_list": "imagenet100", "data.image_size": 224, "data.channels": 3},
    ),
    "images": Benchmark(
        "your own images in data.source; the settings of cljax learn",
        "",
        "split",
        2,
        {"data.channels": 3},
    ),
}
