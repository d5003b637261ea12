"""Measures a taught model on the Grocery Store photos (Klasson, Zhang and Kjellström, 2019).

    python -m benchmarks.grocery GroceryStoreDataset/dataset [PART ...]

The parts are accuracy, unknown, audit, corrections and onnx. It needs scikit-learn.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC, LinearSVC

import cljax
from benchmarks.measure import measure
from cljax.learner.model import Model

_SEEDS = range(5)


def photos(folder: Path) -> tuple[list[Path], np.ndarray]:
    paths = sorted(folder.rglob("*.jpg"))
    return paths, np.array([path.parent.name for path in paths])


def taught(root: Path, folder: Path, *config: str, **fields: Any) -> Model:
    for part in ("Fruit", "Packages", "Vegetables"):
        model = cljax.learn(
            folder, root / "train" / part, *config, overrides=fields, classes="leaf"
        )
    return model


def accuracy(root: Path, model: Model, scratch: Path) -> None:
    (train, labels), (test, truths) = photos(root / "train"), photos(root / "test")
    predictions = model.predict(test)
    right = np.array([each.label for each in predictions]) == truths
    sure = np.array([each.confidence for each in predictions])
    error = np.abs(np.bincount((15 * sure).astype(int).clip(max=14), right - sure)).sum()
    print(f"cljax: {100 * right.mean():.2f}% of {len(test)}, mean confidence {sure.mean():.3f}")
    print(f"Calibration error over 15 bins: {100 * error / len(test):.2f}%")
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


def unknown(root: Path, model: Model, scratch: Path) -> None:
    (test, truths), results = photos(root / "test"), []
    for seed in _SEEDS:
        others = np.random.default_rng(seed).choice(model.class_names, 27, replace=False)
        judged = model.forget(others.tolist()).predict(test, unknown=True)
        model.undo()
        is_known, is_kept = ~np.isin(truths, others), np.array([j.label != "" for j in judged])
        auroc = roc_auc_score(is_known, [each.familiarity for each in judged])
        results.append([auroc, is_kept[is_known].mean(), is_kept[~is_known].mean()])
    print("AUROC, known kept and others kept, by seed and as a mean:")
    print(np.round([*results, np.mean(results, axis=0)], 3))


def audit(root: Path, model: Model, scratch: Path) -> None:
    paths, truths = photos(root / "train")
    for seed in _SEEDS[:3]:
        random, labels = np.random.default_rng(seed), truths.copy()
        flipped = random.choice(len(paths), len(paths) // 20, replace=False)
        labels[flipped] = [random.choice(np.setdiff1d(truths, truths[row])) for row in flipped]
        suspects = cljax.learn(scratch / f"flipped{seed}", paths, labels=labels).audit()
        top = {Path(each.path) for each in suspects[: len(flipped)]}
        print(f"Flipped labels in the top 5%: {np.mean([paths[i] in top for i in flipped]):.3f}")


def corrections(root: Path, model: Model, scratch: Path) -> None:
    """Times whole commands, on a model that has learned each photo four times."""
    large, photo = scratch / "large", photos(root / "train")[0][0]
    for _ in range(4):
        cljax.learn(large, root / "train", again=True, classes="leaf")
    print({key: cljax.load(large).info()[key] for key in ("images", "bytes")})
    for command, *arguments in [
        ("relabel", "Lemon", photo),
        ("forget", "--images", photo),
        ("forget", "--class", "Leek"),
        ("forget", "--call", "2"),
        ("undo",),
        ("rename", "Lime", "Lemon"),
        ("audit",),
    ]:
        print(command, *arguments[:1], measure(command, large, *arguments))


def _pixels(path: Path, how: dict[str, Any]) -> np.ndarray:
    """As a program without cljax would, from the file's metadata."""
    image = Image.open(path).convert("RGB")
    size = [int(how["scaled_height"] * side / min(image.size)) for side in image.size]
    image = image.resize((size[0], size[1]), Image.Resampling[how["interpolation"].upper()])
    whole = int if "rounds down" in how["steps"] else round
    left, top = whole((image.width - how["width"]) / 2), whole((image.height - how["height"]) / 2)
    return np.array(image.crop((left, top, left + how["width"], top + how["height"])))


def onnx(root: Path, model: Model, scratch: Path) -> None:
    from cljax.learner.inputs import as_items, decoded_batches

    resnet = taught(root, scratch / "resnet", **{"model.pretrained": "timm/resnet18.a1_in1k"})
    trained = taught(root, scratch / "er", "er", **{"train.epochs": 2, "data.image_size": 32})
    test = photos(root / "test")[0]
    for each in (trained, resnet, model):
        each.export(file := scratch / "model.onnx")
        session, wanted = onnxruntime.InferenceSession(file), each.manifest.spec.image_format
        batches = [x for _, x in decoded_batches(as_items(test, wanted, False), wanted, False)]
        got = np.concatenate([session.run(None, {"images": pixels})[0] for pixels in batches])
        rows = {(p.path, p.label): p.confidence for p in each.predict(test, 81)}
        expected = np.array([[rows[str(path), name] for name in each.class_names] for path in test])
        same = 100 * np.mean(got.argmax(axis=1) == expected.argmax(axis=1))
        how = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
        own = [
            (_pixels(p, how) == x).all() for p, x in zip(test, np.concatenate(batches), strict=True)
        ]
        gap, megabytes = np.abs(got - expected).max(), file.stat().st_size / 1e6
        print(
            f"{each.info()['backbone']}: {same:.2f}% alike, within {gap:.1e}, {megabytes:.0f} MB; "
            f"Pillow alone gives {np.mean(own):.1%} the same pixels",
            flush=True,
        )


def main(dataset: str, *names: str) -> None:
    parts = {part.__name__: part for part in (accuracy, unknown, audit, corrections, onnx)}
    with tempfile.TemporaryDirectory() as scratch:
        model = taught(root := Path(dataset).resolve(), Path(scratch, "model"))
        for name in names or parts:
            parts[name](root, model, Path(scratch))
            sys.stdout.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
