"""Nothing that was stored is lost: odd folder names, failed saves, lost and edited manifests."""

import errno
import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from etils import epath
from orbax.checkpoint import v1 as ocp
from support import leaves, tiny_config

import cljax
from cljax.errors import CljaxError, UserError
from cljax.experiment import checkpoints, states
from cljax.io.storage import absolute, exclusive, write_failure
from cljax.learner import store

ODD = "birds [2026] ** ? %41 #1 {a} b::c|d"


@pytest.fixture(scope="module")
def run(digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / ODD / "run[0]"
    cljax.train(tiny_config("sgd", digits), folder)
    return folder


@pytest.fixture(scope="module")
def learn(digits):
    config = tiny_config("sgd", digits)
    return lambda folder: cljax.learn(folder, digits, config, again=True)


@pytest.fixture(scope="module")
def model(learn, tmp_path_factory):
    return learn(tmp_path_factory.mktemp("model"))


@pytest.fixture
def folder(model, tmp_path):
    return Path(shutil.copytree(model.store.folder, tmp_path / ODD / "model"))


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def edit(folder, change):
    stored = json.loads((folder / "model.json").read_text())
    change(stored["spec"]["class_names"], stored["calls"][0]["classes"])
    (folder / "model.json").write_text(json.dumps(stored))


@pytest.fixture
def forgetful_disk(monkeypatch):
    """Returns a switch after which a save reports success, and has lost its arrays."""
    save = ocp.save

    def save_and_lose(path, *arguments, **options):
        save(path, *arguments, **options)
        shutil.rmtree(path / "state/ocdbt.process_0")

    return lambda: monkeypatch.setattr(ocp, "save", save_and_lose)


def test_a_model_in_an_oddly_named_folder_learns_more(folder, learn):
    learned = learn(folder)
    np.testing.assert_equal(leaves(cljax.load(folder).state), leaves(learned.state))
    assert (folder / "states/2/state/state/manifest.ocdbt").exists()  # Orbax alone can read it


def test_an_oddly_named_run_is_loaded_and_its_analyses_are_reported(run, tmp_path):
    assert cljax.load(run).class_names == ["0", "1", "2", "3"]
    (run / "analyses").mkdir()
    analysis = {"title": "Wing span", "summary": {"Span": 1.0}, "settings": {}}
    (run / "analyses/span.json").write_text(json.dumps(analysis))
    assert "Wing span" in Path(cljax.report(run.parent, tmp_path)).read_text()


def test_a_state_whose_parts_orbax_left_unmerged_opens(model, tmp_path, caplog):
    folder = shutil.copytree(model.store.folder, tmp_path / "birds [2026]")
    path = epath.Path(folder / model.manifest.state)
    metadata = states.read_metadata(path)
    path.rmtree()
    ocp.save(path, states._named_leaves(model.state), custom_metadata=metadata)
    before = files(folder)
    caplog.clear()
    np.testing.assert_equal(leaves(cljax.load(folder).state), leaves(model.state))
    assert files(folder) == before
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


@pytest.mark.parametrize("name", ["a\\b", "logs:", os.fsdecode(b"caf\xe9")])
def test_a_name_that_orbax_cannot_take_is_refused_and_a_link_serves(name, folder, tmp_path):
    with pytest.raises(UserError, match="Rename it"), exclusive(absolute(tmp_path / name)):
        pass
    (tmp_path / "link").symlink_to(folder.rename(tmp_path / name))
    with pytest.raises(UserError, match="Rename it"):
        cljax.load(tmp_path / name)
    assert len(cljax.load(tmp_path / "link").calls) == 1


def test_a_local_folder_is_not_taken_for_a_bucket():
    with pytest.raises(UserError, match="would be taken for gs://home/run"):
        absolute("/gs/home/run")


def test_a_model_is_kept_until_its_successor_is_read_back(folder, learn, forgetful_disk):
    before = files(folder)
    forgetful_disk()
    with pytest.raises(CljaxError, match="cannot be read back"):
        learn(folder)
    assert files(folder) == before


def test_checkpoints_are_kept_until_their_successor_is_read_back(model, tmp_path, forgetful_disk):
    saved = checkpoints.Checkpoints(absolute(tmp_path))
    for _ in range(2):
        saved.save(model.state, {})
    saved.wait()
    forgetful_disk()
    saved.save(model.state, {})
    with pytest.raises(CljaxError, match="cannot be read back"):
        saved.wait()
    assert saved.numbers() == [1, 2]


@pytest.mark.parametrize("began_as_a_run", [False, True])
def test_states_without_their_manifest_are_left_alone(began_as_a_run, folder, run, learn):
    if began_as_a_run:
        shutil.copytree(run, folder, dirs_exist_ok=True)
    (folder / "model.json").unlink()
    before = files(folder)
    for action in (learn, cljax.load):
        with pytest.raises(UserError, match=r"states/ but no model\.json"):
            action(folder)
    assert files(folder) == before


def test_a_first_learn_that_was_cut_off_needs_no_clearing(learn, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(store, "write_json", lambda *_: exit())
        learn(tmp_path)
    assert (tmp_path / "states/1/state").exists()
    assert len(learn(tmp_path).calls) == 1
    assert os.listdir(tmp_path / "states") == ["1"]


def test_a_class_renamed_throughout_keeps_its_score(folder, model, digits, tmp_path):
    def rename(names, learned):
        names[names.index("0")] = learned[learned.index("0")] = "10"

    edit(folder, rename)
    arrays = dict(np.load(digits))
    for part in ("y_train", "y_test"):
        arrays[part] = np.where(arrays[part] == 0, 10, arrays[part])
    np.savez(tmp_path / "renamed.npz", **arrays)
    renamed = cljax.load(folder).evaluate(tmp_path / "renamed.npz")
    assert renamed.by_class["10"] == model.evaluate(digits).by_class["0"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda names, _: names.__setitem__(0, "zero"), "\"calls\" has '0', which"),
        (lambda _, learned: learned.append("cat"), "\"calls\" has 'cat', which"),
        (lambda names, _: names.__setitem__(0, "1"), "'1' twice"),
        (lambda names, _: names.__setitem__(0, 0), "0 is not text"),
        (lambda *both: [each.pop() for each in both], "3 names for 4 classes"),
        (lambda names, _: names.append("cat"), "5 names for 4 classes"),
        (lambda names, _: names.reverse(), "the order"),
        (lambda _, learned: learned.pop(), "has changed"),
    ],
)
def test_any_other_edit_of_the_classes_is_named(change, cause, folder):
    edit(folder, change)
    with pytest.raises(UserError, match=cause):
        cljax.load(folder)


@pytest.mark.parametrize(
    ("error", "exit_code", "remedy"),
    [
        (OSError(errno.EROFS, os.strerror(errno.EROFS)), 2, "Make the folder writable"),
        (OSError(errno.EACCES, os.strerror(errno.EACCES)), 2, "Make the folder writable"),
        (ValueError("PERMISSION_DENIED: Error writing"), 2, "Make the folder writable"),
        (OSError(errno.EISDIR, os.strerror(errno.EISDIR)), 2, "Check the path"),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 1, "Make room"),
        (OSError(errno.EIO, os.strerror(errno.EIO)), 1, "Run the same command"),
    ],
)
def test_the_remedy_for_a_failed_write_fits_its_cause(error, exit_code, remedy):
    failure = write_failure(Path("a"), error)
    assert failure.exit_code == exit_code and f"whole. {remedy}" in str(failure)
