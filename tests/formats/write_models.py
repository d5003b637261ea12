"""Stores taught models of each kind, with their histories, for later versions to open.

    PYTHONPATH=tests python tests/formats/write_models.py

It uses documented calls alone, so it runs on any release. Never replace an archive.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from checkpoints import write_checkpoint
from support import tiny_config, write_digits

import cljax


def described(model, images):
    info = model.info()
    return {
        "answers": [each[1:3] for each in model.predict(images)],
        "features": model.embed(images[:2]).features.tolist(),
        **{key: info[key] for key in ("classes", "calls", "keeps_features")},
    }


def write_models():
    """Returns what each model said after each of its changes."""
    data = np.load("digits.npz")
    images, labels = data["x_train"], data["y_train"]
    first, second = ((images[rows], labels[rows]) for rows in (labels < 2, labels >= 2))
    vit = {"model.pretrained": write_checkpoint(Path("vit"), "dinov2")}
    patches = {"model.pretrained": "", "method.filters": 2}
    cljax.train(tiny_config("sgd", "digits.npz"), "run")
    more = [lambda model: model.learn(second, again=True), lambda model: model.rename("0", "香蕉")]
    corrections = [
        lambda model: model.relabel("2", images[:3]),
        lambda model: model.forget(images=images[3:6]),
        lambda model: model.learn(1000.0 + 8.0 * data["x_test"][:2], "deep"),
    ]
    histories = {}
    for name, make, changes in [
        ("table", lambda: cljax.learn("table", first, overrides=vit), more + corrections),
        ("sums", lambda: cljax.learn("sums", first, overrides=vit, sums_only=True), more),
        ("patches", lambda: cljax.learn("patches", first, overrides=patches), more),
        ("er", lambda: cljax.learn("er", first, tiny_config("er", "digits.npz")), more),
        ("run", lambda: cljax.load("run"), more),
    ]:
        model = make()
        histories[name] = [described(model, data["x_test"])]
        histories[name] += [described(change(model), data["x_test"]) for change in changes]
    shutil.rmtree("vit")
    return histories


def main():
    here = Path(__file__).resolve().parent
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_digits("digits.npz")
        Path("histories.json").write_text(json.dumps(write_models()))
        version = json.loads(Path("table/model.json").read_text())["format_version"]
        shutil.make_archive(str(here / f"version{version}_models"), "zip")


if __name__ == "__main__":
    main()
