"""Models of each kind open with their histories. `write_models.py` wrote them at 1e08884."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import cljax
from cljax.experiment import states

KINDS = ("table", "sums", "patches", "er", "run")


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def histories():
        shutil.unpack_archive(Path(__file__).parent / "version2_models.zip", tmp_path)
        return json.loads(Path("histories.json").read_text())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLJAX_CACHE_DIR", str(tmp_path / "cache"))
    return histories


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def assert_as_stored(model, stored):
    images, info = np.load("digits.npz")["x_test"], model.info()
    labels, confidences = zip(*stored["answers"], strict=True)
    predictions = model.predict(images)
    assert tuple(each.label for each in predictions) == labels
    np.testing.assert_allclose([each.confidence for each in predictions], confidences, atol=1e-3)
    np.testing.assert_allclose(model.embed(images[:2]).features, stored["features"], atol=1e-4)
    assert all(info[key] == stored[key] for key in ("classes", "calls", "keeps_features"))


@pytest.mark.parametrize("kind", KINDS)
def test_each_version_in_the_history_answers_as_it_did(kind, unpack):
    *earlier, last = unpack()[kind]
    before, model = files(kind), cljax.load(kind)
    assert_as_stored(model, last)
    with pytest.raises(cljax.UserError, match="Unknown class"):
        model.rename("none", "other")
    assert files(kind) == before
    model.learn(np.load("digits.npz")["x_test"][5:8], "more")
    assert not Path(kind, "states").exists()
    for stored in (last, *reversed(earlier)):
        assert_as_stored(model.undo(), stored)
    assert not model.info()["undo"]


def test_an_older_table_keeps_its_encoder_and_gains_all_commands(unpack):
    history, data = unpack()["table"], np.load("digits.npz")
    shutil.copytree("table", "copy")
    model = cljax.load("table")
    assert all(each.familiarity > 0 for each in model.predict(data["x_test"], unknown=True))
    model.export("older.onnx")
    assert_as_stored(model.rename("1", "one").rename("one", "1"), history[-1])
    assert model.info()["precision"] == "float32"
    with pytest.raises(cljax.UserError, match="already learned all"):
        model.learn(data["x_train"][-5:], data["y_train"][-5:])
    assert model.merge("both", "copy").info()["images"] == model.info()["images"]
    assert model.store.version().spec.value_range
    assert not model.forget("deep").store.version().spec.value_range


def test_a_purge_passes_a_damaged_version_and_clears_what_that_release_cached(unpack):
    unpack()
    Path("table/states/1/images.npz").unlink()
    for name in ("features", "learn-abc", "compiled", "data"):
        Path("cache", name).mkdir(parents=True)
    Path("table/states/texas").mkdir()
    assert "deep" not in cljax.load("table").forget("deep", purge=True).class_names
    assert [path.name for path in Path("cache").iterdir()] == ["data"]
    assert [path.name for path in Path("table/states").iterdir()] == ["texas"]


def test_a_damaged_version_is_dropped_and_the_others_stay(unpack, caplog):
    history = unpack()["table"]
    Path("table/states/1/images.npz").unlink()
    model = cljax.load("table").rename("1", "one")
    assert len(model.info()["undo"]) == len(history) - 1
    assert_as_stored(model.undo(), history[-1])


def test_a_version_that_may_not_be_read_stops_the_upgrade(unpack, monkeypatch):
    unpack()
    before, read = files("table"), states.read_record

    def refuse_the_first(path):
        if path.parent.name == "1":
            raise PermissionError(13, "Permission denied")
        return read(path)

    monkeypatch.setattr(states, "read_record", refuse_the_first)
    with pytest.raises(cljax.UserError, match="Check its rights"):
        cljax.load("table").rename("1", "one")
    assert files("table") == before


def test_a_migration_that_is_cut_off_leaves_the_older_model(unpack, monkeypatch):
    history = unpack()["sums"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("cljax.learner.store.write_json", lambda *_: exit())
        cljax.load("sums").undo()
    assert Path("sums/model.db").exists()
    assert_as_stored(cljax.load("sums"), history[-1])
    assert_as_stored(cljax.load("sums").undo(), history[-2])


@pytest.mark.parametrize("kind", ["er", "run"])
def test_states_without_their_manifest_are_left_alone(kind, unpack):
    unpack()
    Path(kind, "model.json").unlink()
    before = files(kind)
    for action in (lambda: cljax.learn(kind, "digits.npz"), lambda: cljax.load(kind)):
        with pytest.raises(cljax.UserError, match=r"states/ but no model\.json"):
            action()
    assert files(kind) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda names, _: names.__setitem__(1, "one"), "\"calls\" has '1', which"),
        (lambda _, learned: learned.append("cat"), "\"calls\" has 'cat', which"),
        (lambda names, _: names.__setitem__(0, "1"), "'1' twice"),
        (lambda names, _: names.__setitem__(0, 0), "0 is not text"),
        (lambda names, _: names.append("cat"), "damaged"),
        (lambda names, _: names.reverse(), "the order"),
        (lambda _, learned: learned.pop(), "has changed"),
    ],
)
def test_an_edit_of_the_classes_is_named(change, cause, unpack):
    unpack()
    stored = json.loads(Path("er/model.json").read_text())
    change(stored["spec"]["class_names"], stored["calls"][0]["classes"])
    Path("er/model.json").write_text(json.dumps(stored))
    with pytest.raises(cljax.UserError, match=cause):
        cljax.load("er")
