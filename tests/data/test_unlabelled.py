"""A second source of images reaches the stages that ask for it."""

import json

import numpy as np
import pytest
from support import tiny_config

import cljax
from cljax.core import Method, Stage
from cljax.testing import digit_tasks


def noting(setup):
    """Marks each grey level that it meets among the unlabelled images."""

    def step(state, batch, key):
        levels = state.memory["levels"].at[batch.unlabelled[:, 0, 0, 0]].set(True)
        return state.with_memory(levels=levels), {}

    def init(key):
        return setup.new_state(key).with_memory(levels=np.zeros(256, bool))

    stage = Stage("note", 1, step, reads_unlabelled=True)
    return Method(init=init, stages=lambda task: [stage], predict=setup.predict)


def test_each_task_gives_all_of_its_own(tmp_path):
    def tasks(*levels):
        return [
            cljax.task(
                *((part.images(), part.labels) for part in (task.train, task.test)),
                unlabelled=np.uint8(own)[:, None, None] * np.ones((14, 14), np.uint8),
            )
            for task, own in zip(digit_tasks(), levels, strict=True)
        ]

    run = cljax.fit(noting, tasks([3, 5, 7], [11, 13]), workdir=tmp_path)
    assert np.flatnonzero(run.state.memory["levels"]).tolist() == [3, 5, 7, 11, 13]
    with pytest.raises(cljax.UserError, match="images or labels"):
        cljax.fit(noting, tasks([3, 5, 7], [11, 17]), workdir=tmp_path)


def test_a_config_brings_them_to_the_tasks_format(digits, tmp_path):
    def side_loss(name, fields):
        cljax.train(tiny_config("muc", digits, fields), tmp_path / name)
        lines = (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        return [row["loss"] for row in map(json.loads, lines) if row["stage"] == "side"]

    noise = np.random.default_rng(0).integers(0, 256, (9, 20, 20, 3), np.uint8)
    np.savez(tmp_path / "other.npz", x_train=noise, y_train=np.arange(9))
    given = side_loss("given", {"data.unlabelled_source": str(tmp_path / "other.npz")})
    assert given and given != side_loss("own", {})
