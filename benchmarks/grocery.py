"""Measures a taught model on the Grocery Store photos (Klasson, Zhang and Kjellström, 2019).

    python -m benchmarks.grocery GroceryStoreDataset/dataset [PART ...]

The parts are accuracy, unknown, uneven, wide, audit, onnx and haswell. It needs scikit-learn, and
the last part QEMU.
"""

import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC, LinearSVC

import cljax
from cljax.learner.classifier import head_settings, softmax
from cljax.learner.head import Head, fit_head
from cljax.learner.model import Model

_SEEDS = range(5)


def photos(folder: Path) -> tuple[list[Path], np.ndarray]:
    paths = sorted(folder.rglob("*.jpg"))
    return paths, np.array([path.parent.name for path in paths])


def taught(root: Path, folder: Path, *config: str, **options: Any) -> Model:
    for part in ("Fruit", "Packages", "Vegetables"):
        model = cljax.learn(folder, root / "train" / part, *config, classes="leaf", **options)
    return model


def accuracy(root: Path, model: Model, scratch: Path) -> None:
    (train, labels), (test, truths) = photos(root / "train"), photos(root / "test")
    for each in (model, taught(root, scratch / "float32", precision="float32")):
        result = each.evaluate(test, truths)
        assert result.unknown
        print(
            f"{each.info()['precision']}: {result.accuracy:.2f}% of {result.images}, "
            f"mean confidence {result.confidence:.1f}%, "
            f"calibration error {result.calibration_error:.2f}%, "
            f"--unknown keeps {result.unknown.known_kept:.1f}%"
        )
    peers = [
        *(LinearDiscriminantAnalysis("lsqr", s) for s in ("auto", 0.01, 0.1)),
        *(RidgeClassifier(alpha) for alpha in (0.01, 0.1, 1)),
        *(LogisticRegression(C=c, max_iter=500) for c in (100, 1000)),
        LinearSVC(C=10),
        SVC(C=10),
        KNeighborsClassifier(1),
    ]
    rows, test_rows = model.embed(train).features, model.embed(test).features
    for peer in peers:
        print(f"{100 * peer.fit(rows, labels).score(test_rows, truths):.2f} {peer}")


class Trials:
    """Fits the model's kind of head to some of its photos, and has the test photos' features."""

    def __init__(self, root: Path, model: Model) -> None:
        version, self.table = model.store.read()
        self.settings, (test, truths) = head_settings(version), photos(root / "test")
        self.features = model.embed(test).features
        self.truths = np.array([version.spec.class_names.index(name) for name in truths])
        self.classes = len(version.spec.class_names)

    def head(self, counts: np.ndarray, seed: int) -> Head:
        """Class k gives `counts[k]` photos, drawn at random. With 0 it is left out."""
        order = np.random.default_rng(seed).permutation(len(self.table))
        parts = [order[self.table.labels[order] == k][:count] for k, count in enumerate(counts)]
        rows = np.concatenate(parts)
        rows = rows[np.argsort(self.table.digests[rows].view("S16"))]
        classes, labels = np.unique(self.table.labels[rows], return_inverse=True)
        return fit_head(self.table.features[rows], labels, len(classes), self.settings)

    def some_classes(self, count: int, seed: int) -> np.ndarray:
        return np.random.default_rng([1, seed]).permutation(self.classes) < count


def unknown(root: Path, model: Model, scratch: Path) -> None:
    """Leaves 27 classes out, and gives the others few photos or all."""
    trials = Trials(root, model)
    print("Photos a class: AUROC, known kept, others kept; and the range of the known kept")
    for count in (2, 3, 5, 10, 1000):
        results = []
        for seed in _SEEDS:
            is_learned = trials.some_classes(54, seed)
            head, is_known = trials.head(count * is_learned, seed), is_learned[trials.truths]
            scores = head.familiarity(trials.features)
            is_kept = scores >= head.threshold(0.95)
            auroc = roc_auc_score(is_known, scores)
            results.append([auroc, is_kept[is_known].mean(), is_kept[~is_known].mean()])
        known = np.array(results)[:, 1]
        print(count, np.mean(results, axis=0).round(3), known.min().round(3), known.max().round(3))


def uneven(root: Path, model: Model, scratch: Path) -> None:
    """Gives 20 classes few photos, and the others as few or all."""
    trials = Trials(root, model)
    print("Photos of the 20 and of the others: each group's accuracy, and the 20's sure mistakes")
    for few, rest in (1, 1), (1, 1000), (2, 1000), (3, 1000), (1000, 1000):
        results = []
        for seed in _SEEDS:
            is_few = trials.some_classes(20, seed)
            head, own = trials.head(np.where(is_few, few, rest), seed), is_few[trials.truths]
            probabilities = softmax(head.logits(trials.features))
            is_right = probabilities.argmax(axis=1) == trials.truths
            is_sure_mistake = ~is_right & (probabilities.max(axis=1) > 0.9)
            results.append(
                [is_right[own].mean(), is_right[~own].mean(), is_sure_mistake[own].mean()]
            )
        print(few, rest, (100 * np.mean(results, axis=0)).round(1))


def wide(root: Path, model: Model, scratch: Path) -> None:
    """Lays every third photo into the middle of a grey 4:1 image, or at its left end."""
    (train, labels), (test, truths) = photos(root / "train"), photos(root / "test")
    for name, place in ("middle", 0.5), ("end", 0.0):

        def widened(paths: list[Path], place: float = place) -> list[np.ndarray]:
            squares = (ImageOps.fit(Image.open(path), (256, 256)) for path in paths[::3])
            padded = (
                ImageOps.pad(x, (1024, 256), color="grey", centering=(place, 0)) for x in squares
            )
            return list(map(np.asarray, padded))

        own = cljax.learn(scratch / name, widened(train), labels=labels[::3])
        scores = (each.evaluate(widened(test), truths[::3]).accuracy for each in (own, model))
        print("In the {}: {:.1f}% if taught so, {:.1f}% if taught the photos".format(name, *scores))


def audit(root: Path, model: Model, scratch: Path) -> None:
    paths, truths = photos(root / "train")
    for seed in _SEEDS[:3]:
        random, labels = np.random.default_rng(seed), truths.copy()
        flipped = random.choice(len(paths), len(paths) // 20, replace=False)
        labels[flipped] = [random.choice(np.setdiff1d(truths, truths[row])) for row in flipped]
        suspects = cljax.learn(scratch / f"flipped{seed}", paths, labels=labels).audit()
        top = {Path(each.path) for each in suspects[: len(flipped)]}
        print(f"Flipped labels in the top 5%: {np.mean([paths[i] in top for i in flipped]):.3f}")


def onnx(root: Path, model: Model, scratch: Path) -> None:
    """Runs the manual's program on the files, with the exported model."""
    page = (Path(__file__).parents[1] / "docs/your-images.md").read_text("utf-8")
    program = next(x for x in re.findall(r"```python\n(.*?)```", page, re.S) if "onnxruntime" in x)
    resnet = taught(root, scratch / "r", overrides={"model.pretrained": "timm/resnet18.a1_in1k"})
    trained = taught(
        root, scratch / "er", "er", overrides={"train.epochs": 2, "data.image_size": 32}
    )
    test = photos(root / "test")[0]
    for each in (trained, resnet, model):
        each.export(file := scratch / "model.onnx")
        names: dict[str, Any] = {}
        with contextlib.chdir(scratch):
            exec(program.replace("photos/check/one/0.png", str(test[0])), names)
        names["threshold"] = 0
        labels, confidences = zip(*map(names["classify"], test), strict=True)
        _, own_labels, own_confidences = zip(*each.predict(test), strict=True)
        same = 100 * np.mean(np.array(labels) == own_labels)
        gap, megabytes = (
            np.abs(np.subtract(confidences, own_confidences)).max(),
            file.stat().st_size / 1e6,
        )
        print(
            f"{each.info()['backbone']}: {same:.2f}% alike, within {gap:.1e}, {megabytes:.1f} MB",
            flush=True,
        )


def haswell(root: Path, model: Model, scratch: Path) -> None:
    """Encodes some photos here, and on an emulated processor without AVX-512 and VNNI."""
    test, file = photos(root / "test")[0][::250], scratch / "features.npz"
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-m", "cljax.main", "embed"]
    subprocess.run([*command, str(model.store.folder), *test, "--out", file], check=True)
    is_same = (np.load(file)["features"] == model.embed(test).features).all(axis=1)
    print(f"{is_same.sum()} of {len(test)} photos have the same features, bit for bit")


def main(dataset: str, *names: str) -> None:
    parts = {
        part.__name__: part for part in (accuracy, unknown, uneven, wide, audit, onnx, haswell)
    }
    with tempfile.TemporaryDirectory() as scratch:
        model = taught(root := Path(dataset).resolve(), Path(scratch, "model"))
        for name in names or parts:
            parts[name](root, model, Path(scratch))
            sys.stdout.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
