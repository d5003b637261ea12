"""ONNX Runtime gives cljax's answers."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from checkpoints import write_checkpoint
from PIL import Image, ImageCms
from support import tiny_config

import cljax


def assert_same_answers(model, images, file):
    """`images` are grey, and of the model's size."""
    model.export(file)
    session = onnxruntime.InferenceSession(file)
    metadata = session.get_modelmeta().custom_metadata_map
    names, threshold = (json.loads(metadata[key]) for key in ("class_names", "unknown_threshold"))
    assert session.get_inputs()[0].shape[2:] == [images.shape[2], 3]
    assert [output.name for output in session.get_outputs()] == ["probabilities", "familiarity"]
    images = np.r_[images, 0 * images[:1]]
    rows = {(p.path, p.label): p.confidence for p in model.predict(images, len(names))}
    expected = [[rows[str(index), name] for name in names] for index in range(len(images))]
    judged = model.predict(images, **{"unknown": True} if threshold else {"threshold": 0.5})
    for size in (1, len(images)):
        got, familiarity = session.run(None, {"images": images[:size, ..., None].repeat(3, -1)})
        np.testing.assert_allclose(got, expected[:size], atol=1e-3)
        np.testing.assert_allclose(familiarity, [j.familiarity for j in judged[:size]], atol=1e-3)
    assert list(familiarity < (threshold or 0.5)) == [each.label == "" for each in judged]


def test_the_default_head_on_a_vit(digits, tmp_path):
    fields = {"model.pretrained": write_checkpoint(tmp_path / "vit", "vit")}
    model = cljax.learn(tmp_path / "model", digits, overrides=fields).rename("0", '香蕉"')
    images = np.array([Image.fromarray(x).resize((16, 16)) for x in np.load(digits)["x_test"]])
    assert_same_answers(model, images, tmp_path / "a.onnx")
    with pytest.raises(cljax.UserError, match=r"End its name with \.onnx"):
        model.export(tmp_path / "model/model.json")


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("analytic", {}),
        ("er", {"model.name": "resnet18", "model.width": 4, "model.stem": "imagenet"}),
        ("owm+s2c2il", {}),
        ("l2p", {}),
    ],
)
def test_other_methods_and_networks(method, fields, digits, tmp_path):
    model = cljax.learn(tmp_path / "model", digits, tiny_config(method, digits, fields))
    assert_same_answers(model, np.load(digits)["x_test"], tmp_path / "a.onnx")


def photos_as_people_save_them(folder):
    random, exif = np.random.default_rng(0), Image.Exif()
    exif[274] = 6

    def picture(width, height, channels=3):
        coarse = Image.fromarray(random.integers(0, 256, (5, 5, channels), np.uint8))
        return coarse.resize((width, height), Image.Resampling.BICUBIC)

    # Swapping two of sRGB's primaries gives a profile that changes the colours.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    deep = Image.fromarray(np.array(picture(30, 30).convert("L")).astype(np.uint16) * 257)
    folder.mkdir()
    for name, image, options in [
        ("plain.jpg", picture(43, 32), {}),
        ("odd.png", picture(37, 50), {}),
        ("transparent.png", picture(40, 40, 4), {}),
        ("palette.png", picture(40, 40).quantize(8), {"transparency": 0}),
        ("sideways.jpg", picture(48, 30), {"exif": exif}),
        ("profile.png", picture(30, 30), {"icc_profile": profile}),
        ("deep.png", deep, {}),
        ("wide.png", picture(130, 30), {}),
        ("tall.png", picture(20, 400), {}),
    ]:
        image.save(folder / name, **options)
    return sorted(folder.iterdir())


@pytest.mark.parametrize("kind", ["dinov2", "timm", "vit", "sgd"])
def test_the_manuals_program_gives_the_models_answers(kind, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = photos_as_people_save_them(tmp_path / "own")
    if kind == "sgd":  # it is grey, and has no threshold
        model = cljax.learn("model", digits, tiny_config("sgd", digits))
    else:
        fields = {"model.pretrained": write_checkpoint(tmp_path / "vit", kind)}
        model = cljax.learn("model", photos, labels=list("abcabcabc"), overrides=fields)
    model.export("model.onnx")
    page = (Path(__file__).parents[2] / "docs/your-images.md").read_text("utf-8")
    program = next(x for x in re.findall(r"```python\n(.*?)```", page, re.S) if "onnxruntime" in x)
    exec(program.replace("photos/check/one/0.png", "own/plain.jpg"), names := {})
    judged = model.predict(photos, **{"threshold": 1e-9} if kind == "sgd" else {"unknown": True})
    for photo, expected in zip(photos, judged, strict=True):
        label, confidence = names["classify"](photo)
        assert (label, confidence) == (expected.label, pytest.approx(expected.confidence, abs=1e-3))


def test_exporting_leaves_none_of_the_model_in_the_cache(shop, tmp_path):
    settings = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")}
    settings |= {"CLJAX_CACHE_DIR": "cache", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command = [sys.executable, "-m", "cljax.main", "export", "model", "a.onnx"]

    def programs_after_export():
        subprocess.run(command, env=settings, check=True)
        return set(Path("cache").rglob("*"))

    first = programs_after_export()
    cljax.load("model").forget(images=next((shop / "call1/zero").iterdir()))
    assert programs_after_export() == first  # a program that held the head would be a new one
