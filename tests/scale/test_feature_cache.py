import contextlib
import sqlite3
import subprocess
import sys

import numpy as np
import pytest
from checkpoints import write_checkpoint
from support import tiny_config

import cljax
from cljax.cli import main
from cljax.errors import UserError
from cljax.io.feature_cache import FeatureCache, feature_folder
from cljax.training.encoding import Encoder

WRITER = """
import os, sys, numpy as np
from cljax.io.feature_cache import FeatureCache
cache = FeatureCache()
for number in range(int(sys.argv[1]), 10**9, 2):
    cache.put({b"%d" % number: np.full(64, number)})
    if number in (400, 401):
        print(flush=True)
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CLJAX_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def train(tiny_vit, digits, tmp_path_factory, monkeypatch):
    """Returns the accuracies, and how many images went through the backbone."""
    computed, put = [], FeatureCache.put
    monkeypatch.setattr(FeatureCache, "put", lambda *both: computed.extend(both[1]) or put(*both))

    def run(method, fields=None):
        computed.clear()
        config = tiny_config(method, digits, {"model.pretrained": tiny_vit} | (fields or {}))
        return cljax.train(config, tmp_path_factory.mktemp("run"))["accuracy_matrix"], len(computed)

    return run


def test_the_backbone_sees_each_image_once_whoever_asks(train, tmp_path, monkeypatch):
    accuracies, computed = train("simplecil")
    assert computed == 85 + 40
    assert train("fecam", {"seed": 3, "scenario.order_seed": 1})[1] == 0
    assert train("simplecil", {"model.raw_inputs": True})[1] == 125
    other = write_checkpoint(tmp_path / "other", seed=1)
    assert train("simplecil", {"model.pretrained": other})[1] == 125
    monkeypatch.setattr("cljax.experiment.preparing.Encoder", lambda *_: None)
    assert train("simplecil") == (accuracies, 0)


def test_scoring_in_batches_of_one_still_gives_the_encoder_several_images(train, monkeypatch):
    sizes, features = [], Encoder.features
    monkeypatch.setattr(Encoder, "features", lambda *x: sizes.append(len(x[2])) or features(*x))
    train("simplecil", {"run.eval_batch_size": 1})
    assert min(sizes) > 1


def test_two_writers_that_are_killed_leave_their_rows_whole():
    command = [sys.executable, "-c", WRITER]
    writers = [subprocess.Popen([*command, first], stdout=subprocess.PIPE) for first in "01"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.kill()
        writer.communicate()
    rows = FeatureCache().get([b"%d" % number for number in range(5000)])
    assert rows.keys() >= {b"%d" % number for number in range(402)}
    assert all(row.tolist() == [int(key)] * 64 for key, row in rows.items())


def test_a_row_with_a_flipped_bit_counts_as_absent():
    FeatureCache().put({b"a": np.full(8, 1.5), b"b": np.full(8, 2.5)})
    with contextlib.closing(sqlite3.connect(feature_folder() / "cache.db")) as database:
        (row,) = database.execute("SELECT value FROM Cache WHERE key = ?", [b"a"]).fetchone()
        damaged = row[:-1] + bytes([row[-1] ^ 0x40])
        database.execute("UPDATE Cache SET value = ? WHERE key = ?", [damaged, b"a"])
        database.commit()
    assert {k: row[0] for k, row in FeatureCache().get([b"a", b"b"]).items()} == {b"b": 2.5}


def test_past_its_limit_the_oldest_rows_leave(monkeypatch):
    monkeypatch.setenv("CLJAX_FEATURE_CACHE_MB", "1")
    cache, keys = FeatureCache(), [b"%d" % number for number in range(1000)]
    cache.put(dict.fromkeys(keys, np.ones(768)))
    kept = list(cache.get(keys))
    assert kept == keys[-len(kept) :] and 2**19 < len(kept) * 768 * 4 <= 2**20
    monkeypatch.setenv("CLJAX_FEATURE_CACHE_MB", "0")
    assert FeatureCache().get(keys) == {}
    monkeypatch.setenv("CLJAX_FEATURE_CACHE_MB", "4GB")
    with pytest.raises(UserError, match="whole megabytes"):
        FeatureCache()


def test_a_damaged_cache_is_passed_over_and_clearing_mends_it(tmp_path, capsys):
    for name in ("features", "decoded", "mine"):
        (tmp_path / "cache" / name).mkdir(parents=True)
        (tmp_path / "cache" / name / "cache.db").write_bytes(b"x" * 2**21)
    (cache := FeatureCache()).put({b"a": np.ones(2)})
    assert cache.get([b"a"]) == {}
    assert main(["cache", "--clear", "features", "mine"]) == 2 and feature_folder().exists()
    assert main(["cache", "--clear", "features"]) == 0
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()[3:5]] == [
        "0.0",
        "2.0",
    ]
    (cache := FeatureCache()).put({b"a": np.ones(2)})
    assert cache.get([b"a"])[b"a"].tolist() == [1, 1]
    assert main(["cache", "--clear"]) == 0
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["mine"]
