"""After any correction, a model answers as a fresh one that was taught the corrected data."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from checkpoints import write_checkpoint
from PIL import Image
from support import tiny_config

import cljax


def answers(model, images):
    return {(p.path, p.label): p.confidence for p in model.predict(images, top_k=99)}


def assert_alike(model, fresh, images):
    assert answers(model, images) == pytest.approx(answers(fresh, images), abs=1e-6)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("seed", range(2))
def test_any_sequence_of_corrections_gives_the_fresh_model(seed, teach, digits, tmp_path):
    random, data = np.random.default_rng(seed), np.load(digits)
    images, unused = data["x_train"], list(np.random.default_rng(seed).permutation(85))

    def more(call):
        return {unused.pop(): (str(random.choice(list("abc"))), call) for _ in range(14)}

    def columns(rows):
        return [images[row] for row in rows], [label for label, _ in rows.values()]

    rows, calls, history = more(1), 1, []  # the label and the call of each image that is known
    model = teach(tmp_path / "model", columns(rows))
    kinds = ["class", "call", "images", "relabel", "rename", "learn", "undo"]
    for kind in [
        "learn",
        "learn",
        *random.permutation(kinds[:-1]),
        "merge",
        "relabel",
        "images",
        "undo",
    ]:
        history.append((dict(rows), calls))
        some = random.choice(list(rows), 3, replace=False)
        (name, call), other = (
            rows[some[0]],
            str(random.choice(sorted(set("abcd") - {rows[some[0]][0]}))),
        )
        if kind == "learn":
            model.learn(*columns(new := more(calls := calls + 1)))
            rows |= new
        elif kind == "merge":
            second = teach(tmp_path / "second", columns(new := more(calls := calls + 1)))
            model, rows = model.merge(tmp_path / "merged", second), rows | new
        elif kind == "class":
            model.forget(name)
            rows = {row: own for row, own in rows.items() if own[0] != name}
        elif kind == "call":
            model.forget(call=call)
            rows = {row: own for row, own in rows.items() if own[1] != call}
        elif kind == "images":
            model.forget(images=list(images[some]))
            rows = {row: own for row, own in rows.items() if row not in some}
        elif kind == "relabel":
            model.relabel(other, list(images[some]))
            rows |= {row: (other, rows[row][1]) for row in some}
        elif kind == "rename":
            model.rename(name, other)
            rows = {row: (other if k == name else k, n) for row, (k, n) in rows.items()}
        else:
            model.undo()
            rows, calls = history[-2]
        if kind in ("call", "merge", "undo"):
            fresh = teach(tmp_path / f"fresh-{kind}", columns(rows))
            assert_alike(cljax.load(model.store.folder), fresh, data["x_test"])


def test_a_wrong_label_is_pointed_out_with_a_command_that_mends_it(shop, cli):
    right, name = cljax.load(shop / "model"), '<b>"it\'s" & $HOME'
    cli("relabel", "model", "zero", shop / "call2" / name)
    assert name not in cljax.load("model").class_names
    message = cli("learn", "model", shop / "call2", code=2).err
    assert "18 images" in message and "known under another label" in message
    echoed = subprocess.check_output(
        ["sh", "-c", "printf '%s\\n' " + message.splitlines()[-1]], text=True
    )
    cli(*echoed.splitlines()[1:])
    assert_alike(cljax.load("model"), right, shop / "test")


def test_corrections_need_no_old_file(shop, cli, tmp_path):
    before = cljax.load(shop / "model")
    Path("new/extra").mkdir(parents=True)
    for index in range(3):
        Image.new("L", (14, 14), 80 * index).save(f"new/extra/{index}.png")
    cli("learn", "model", "new")
    shutil.rmtree("new")
    assert "relabel 1 images as '-3'" in cli("relabel", "model", "--", "-3", "new/extra/0.png").out
    assert "forget 3 images" in cli("forget", "model", "--images", "new").out
    assert_alike(cljax.load("model"), before, shop / "test")
    assert "Taken back:     forget 3 images" in cli("undo", "model").out
    assert json.loads(cli("info", "model", "--json").out)["classes"]["extra"] == 2


def test_a_folder_stands_for_its_deleted_edited_and_damaged_files_too(shop, teach):
    photos = Path(shutil.copytree(shop / "call1", "photos"))
    model = teach("own", photos)
    deleted, edited, damaged, moved, *_ = sorted((photos / "zero").iterdir())
    deleted.unlink()
    Image.open(edited).rotate(90).save(edited)
    damaged.write_text("no")
    moved.rename(photos / "moved.png")
    shutil.copytree(photos / "香蕉", "photos/zero-2")  # its name begins as the folder's does
    assert model.relabel("nil", photos / "zero").info()["classes"] == {"香蕉": 24, "nil": 30}
    shutil.rmtree(photos / "zero")
    (photos / "zero").mkdir()
    Path("link").symlink_to(photos)
    assert model.forget(images="link/zero").info()["classes"] == {"香蕉": 24}


def test_several_conditions_narrow_down_what_is_forgotten(shop, cli):
    model = cljax.load("model").learn(shop / "test")
    cli("forget", "model", "--class", "zero", "--call", 3)
    assert list(model.info()["classes"].values()) == [30, 34, 23, 28]
    cli("forget", "model", "--class", "香蕉", "--images", shop / "call1")
    assert list(model.info()["classes"].values()) == [30, 10, 23, 28]
    assert (
        "no image that meets" in cli("forget", "model", "--class", "zero", "--call", 2, code=2).err
    )


@pytest.mark.parametrize(
    "command",
    [
        "relabel model zero ''",
        "forget model --images ''",
        "predict model ''",
        "learn model ''",
        "evaluate model ''",
        "learn '' photos",
    ],
)
def test_an_empty_path_is_not_the_working_folder(command, shop, cli):
    cljax.load("model").learn(shutil.copytree(shop / "test", "photos"))
    before = files("model")
    assert "empty text" in cli(*shlex.split(command), code=2).err
    assert files("model") == before


def test_a_value_range_leaves_with_the_last_call_that_needed_it(shop, digits):
    model, images = cljax.load("model"), np.load(digits)["x_test"]
    before = answers(model, images / 255)
    model.learn(images[:3] * 8.0 - 900, "deep").learn(images[3:6] * 8.0 - 900, "deep")
    in_range = answers(model.forget(call=3), images[6:] * 8.0 - 900)
    assert in_range == pytest.approx(answers(model, images[6:]), abs=1e-6)
    assert answers(model.forget(call=4), images / 255) == before


def test_a_range_that_the_first_call_gave_leaves_with_it(shop, teach, digits):
    deep = np.load(digits)["x_test"] * 8.0 + 1000
    model = teach("own", deep[:4], labels="deep", value_range=(0, 60000)).learn(shop / "call1")
    model.forget(call=1).learn(deep[4:8], "deep")
    assert_alike(model, teach("fresh", shop / "call1").learn(deep[4:8], "deep"), deep)


def test_a_model_of_sums_merges_classes_exactly_and_refuses_the_rest(shop, teach, cli):
    sums = teach("sums", shop / "call1", sums_only=True).learn(shop / "call2")
    assert not sums.store.read()[1].features.size
    for command in (["forget", "--call", 1], ["relabel", "x", shop / "call1"], ["audit"]):
        assert "keeps only their sums" in cli(command[0], "sums", *command[1:], code=2).err
    before = answers(sums, shop / "test")
    paths = sorted(shop.glob("call*/*/*.png"))
    labels = [path.parent.name.replace("zero", "-3") for path in paths]
    fresh = answers(teach("fresh", paths, labels=labels, sums_only=True), shop / "test")
    assert answers(sums.rename("zero", "-3"), shop / "test") == pytest.approx(fresh, abs=2e-3)
    assert sums.info()["classes"] == {"香蕉": 24, '<b>"it\'s" & $HOME': 18, "-3": 43}
    assert answers(sums.undo(), shop / "test") == before


def test_a_trained_model_renames_and_undoes(digits, tmp_path):
    model = cljax.learn(tmp_path, digits, tiny_config("sgd", digits))
    images = np.load(digits)["x_test"]
    before = answers(model, images)
    renamed = {(path, label.replace("0", "nil")): p for (path, label), p in before.items()}
    assert answers(model.rename("0", "nil"), images) == renamed
    with pytest.raises(cljax.UserError, match="cannot merge two classes exactly"):
        model.rename("nil", "1")
    with pytest.raises(cljax.UserError, match="trained by sgd"):
        model.forget("1")
    assert answers(model.learn(digits, again=True).undo().undo(), images) == before


def test_mistakes_are_named_and_change_nothing(shop, cli, tmp_path):
    other = write_checkpoint(tmp_path / "weights", seed=1)
    cli("learn", "other", shop / "call1", f"--config.model.pretrained={other}")
    before, photo = files("model"), next((shop / "call1/zero").iterdir())
    for command, cause in [
        ("forget model", "Say what to forget"),
        ("forget model --class zer0", "zero"),
        ("forget model --call 3", "from 1 to 2"),
        (f"forget model --images {shop / 'call1'} {shop / 'call2'}", "all that the model knows"),
        (f"forget model --images {shop / 'test'}", "has not learned"),
        (f"relabel model zero {photo}", "already"),
        (f"relabel model ' ' {photo}", "needs a name"),
        ("rename model zero zero", "already"),
        ("merge out model", "two models or more"),
        ("merge out model other", "different backbones"),
        ("merge model other other", "holds a model"),
        (f"learn model {shop / 'test'} --sums-only", "for a new one"),
        (f"learn model {shop / 'test'} --precision float32", "for life"),
        ("undo nowhere", "no model in"),
    ]:
        output = cli(*shlex.split(command), code=2)
        assert cause in output.err and len(output.err.splitlines()) <= 3 and not output.out
    assert files("model") == before and not Path("out").exists()
