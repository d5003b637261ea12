"""Runs OWM on disjoint MNIST, and the S²C²IL paper's four variants on cifar10_small.

    python -m benchmarks.reproduce_s2c2il runs/s2c2il-paper

Finished runs are looked up and unfinished ones resumed, so the script can be stopped at any time.
"""

import argparse
import statistics
from pathlib import Path

import cljax

VARIANTS = {
    "owm": ("owm:cifar10_small", {}),
    "owm+cl": ("owm:cifar10_small", {"method.smoothing": True}),
    "sla+owm": ("s2c2il:cifar10_small", {"method.smoothing": False}),
    "s2c2il": ("s2c2il:cifar10_small", {}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--cifar-seeds", type=int, default=1)
    arguments = parser.parse_args()
    rows = [(name, *variant, arguments.cifar_seeds) for name, variant in VARIANTS.items()]
    for name, spec, fields, seeds in [("disjoint", "owm:disjoint_mnist", {}, 3), *rows]:
        accuracies = [
            cljax.train(
                cljax.load_config(spec, {**fields, "seed": seed}), arguments.root / f"{name}-{seed}"
            )["final_accuracy"]
            for seed in range(seeds)
        ]
        each = ", ".join(f"{accuracy:.2f}" for accuracy in accuracies)
        print(f"{name}: mean {statistics.mean(accuracies):.2f} of {each}", flush=True)


if __name__ == "__main__":
    main()
