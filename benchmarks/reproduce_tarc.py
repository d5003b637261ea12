"""Runs the MNIST columns of the TARC paper's Tables 1 and 2, and prints them beside the paper's.

    python -m benchmarks.reproduce_tarc runs/tarc-paper

Finished runs are looked up and unfinished ones resumed, so the script can be stopped at any time.
"""

import argparse
import statistics
from pathlib import Path

import cljax

# Method, base and buffer size. Then, from Bhat, Zonooz and Arani (2022): R-MNIST accuracy, forward
# transfer and backward transfer, and MNIST-360 accuracy.
PUBLISHED = [
    (("joint", "", 0), (96.52, None, None, 82.05)),
    (("sgd", "", 0), (70.76, None, None, 21.09)),
    (("oewc", "", 0), (76.06, 52.41, -21.55, None)),
    (("tarc", "oewc", 0), (89.57, 74.05, -1.56, None)),
    (("si", "", 0), (81.39, 52.79, -17.82, None)),
    (("tarc", "si", 0), (87.91, 71.81, -1.40, None)),
    (("er", "", 200), (85.18, 62.33, -12.30, 52.36)),
    (("tarc", "er", 200), (90.10, 75.65, -1.37, 69.54)),
    (("er", "", 500), (88.03, 65.92, -9.26, 66.27)),
    (("tarc", "er", 500), (90.00, 76.01, -1.51, 72.25)),
]
COLUMNS = [
    ("R-MNIST", "rot_mnist", "final_accuracy"),
    ("Forward transfer", "rot_mnist", "forward_transfer"),
    ("Backward transfer", "rot_mnist", "backward_transfer"),
    ("MNIST-360", "mnist360", "final_accuracy"),
]
SEEDS = (0, 1, 2)


def run(root: Path, row: tuple[str, str, int], benchmark: str, seed: int) -> dict[str, float]:
    method, base, buffer_size = row
    fields = {"seed": seed, "method.base": base, "method.buffer_size": buffer_size}
    config = cljax.load_config(f"{method}:{benchmark}", {k: v for k, v in fields.items() if v})
    return cljax.train(config, root / f"{benchmark}-{method}{base}-{buffer_size}-{seed}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    root = parser.parse_args().root
    print("| Method | Buffer | " + " | ".join(f"{name} | Paper" for name, *_ in COLUMNS) + " |")
    print("| --- " * (2 + 2 * len(COLUMNS)) + "|")
    for row, figures in PUBLISHED:
        cells = [" + ".join(filter(None, (row[1], row[0]))), str(row[2] or "")]
        for (_, benchmark, key), published in zip(COLUMNS, figures, strict=True):
            if published is None:
                cells += ["", ""]
                continue
            values = [run(root, row, benchmark, seed)[key] for seed in SEEDS]
            mean, deviation = statistics.mean(values), statistics.stdev(values)
            cells += [f"{mean:.2f} ± {deviation:.2f}", f"{published:.2f}"]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
