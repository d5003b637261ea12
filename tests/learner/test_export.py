"""ONNX Runtime gives cljax's answers."""

import json

import numpy as np
import onnxruntime
import pytest
from checkpoints import write_checkpoint
from PIL import Image
from support import tiny_config

import cljax


def assert_same_answers(model, images, file):
    """`images` are grey, and of the model's size."""
    model.export(file)
    session = onnxruntime.InferenceSession(file)
    metadata = session.get_modelmeta().custom_metadata_map
    names, threshold = (json.loads(metadata[key]) for key in ("class_names", "unknown_threshold"))
    assert session.get_inputs()[0].shape == ["N", *images.shape[1:], 3]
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
