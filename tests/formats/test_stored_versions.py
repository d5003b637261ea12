"""What earlier releases stored still opens, whole. The archives hold a few MNIST digits."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from saves import assert_equal_up_to_rounding, saved_arrays

import cljax
from cljax.experiment.run_folder import RunFolder
from cljax.io.storage import FORMAT_VERSION


@pytest.fixture(autouse=True, params=range(1, FORMAT_VERSION + 1), ids="version{}".format)
def inside_the_archive(request, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / f"version{request.param}.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["model", "finished/er+tarc", "finished/owm+s2c2il"])
def test_a_stored_model_gives_the_answers_that_it_gave(name):
    labels, confidences = zip(*json.loads(Path("answers.json").read_text())[name], strict=True)
    predictions = cljax.load(name).predict(np.load("digits.npz")["x_test"])
    assert tuple(each.label for each in predictions) == labels
    np.testing.assert_allclose([each.confidence for each in predictions], confidences, atol=1e-3)


@pytest.mark.parametrize("method", ["er+tarc", "owm+s2c2il"])
def test_a_stopped_run_ends_as_it_did_in_its_own_release(method):
    folder = RunFolder(f"stopped/{method}")
    assert not folder.results.exists()
    cljax.train(folder.stored_config(), folder.path)
    assert_equal_up_to_rounding(saved_arrays(folder.path), dict(np.load(f"{method}.npz")))


def test_a_stored_model_gains_rename_and_undo_and_knows_its_images():
    model, data = cljax.load("model"), np.load("digits.npz")
    before, name = model.predict(data["x_test"]), model.class_names[0]
    assert model.info()["classes"][name] == (data["y_train"] == int(name)).sum()
    with pytest.raises(cljax.UserError, match="keeps only their sums"):
        model.forget(name)
    model.rename(name, "new")
    labels = ["new" if str(label) == name else label for label in data["y_train"]]
    with pytest.raises(cljax.UserError, match="already learned all"):
        model.learn(data["x_train"], labels)
    model.learn(data["x_test"][:3], "more").rename("more", "new").undo().undo().undo()
    assert cljax.load("model").predict(data["x_test"]) == before
