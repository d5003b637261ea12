"""More of what commit ad58953 stored: a run of each kind of state, and two models.

`version1_methods.zip` has runs that were stopped in their second task, the arrays and answers that
they ended with there, and a few MNIST digits.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from saves import assert_equal_up_to_rounding, saved_arrays

import cljax
from cljax.experiment.run_folder import RunFolder


@pytest.fixture(autouse=True)
def inside_the_archive(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "version1_methods.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_answers_as_before(folder, name):
    labels, confidences = zip(*json.loads(Path("answers.json").read_text())[name], strict=True)
    predictions = cljax.load(folder).predict(np.load("digits.npz")["x_test"])
    assert tuple(each.label for each in predictions) == labels
    np.testing.assert_allclose([each.confidence for each in predictions], confidences, atol=1e-3)


@pytest.mark.parametrize("method", ["anchor", "er+tarc_plus", "fetril", "icarl", "pass", "si"])
def test_a_stopped_run_ends_as_it_did(method):
    folder = RunFolder(f"stopped/{method}")
    cljax.train(folder.stored_config(), folder.path)
    assert_equal_up_to_rounding(saved_arrays(folder.path), dict(np.load(f"{method}.npz")))
    assert_answers_as_before(folder.path, f"finished/{method}")


def test_a_finished_run_gains_the_pooled_accuracies():
    folder = RunFolder("finished/anchor")
    assert "pooled_accuracy" not in json.loads(folder.results.read_text())
    results = cljax.train(folder.stored_config(), folder.path)
    assert results["pooled_accuracy"] == pytest.approx(results["final_accuracy"])  # equal tasks


@pytest.mark.parametrize("name", ["er_model", "many_classes"])
def test_a_model_answers_as_it_did_and_learns_more(name):
    assert_answers_as_before(name, name)
    known = cljax.load(name).class_names
    np.savez("more.npz", x_train=np.load("digits.npz")["x_test"][:4], y_train=["new"] * 4)
    assert cljax.learn(name, "more.npz").class_names == [*known, "new"]
