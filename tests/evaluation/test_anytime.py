import json
import signal

import chex
import numpy as np
import pytest
from saves import saved_arrays, signal_after_save
from support import tiny_config

import cljax
from cljax.errors import Interrupted


def scores(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row["accuracy"] for row in rows if row["stage"] == "anytime"}


def test_scores_are_taken_on_time_change_no_training_and_resume(digits, tmp_path, monkeypatch):
    plain = cljax.train(tiny_config("er", digits), tmp_path / "plain")  # 14 and 8 steps
    assert plain["anytime_accuracy"] is None
    config = tiny_config("er", digits, {"run.eval_steps": 5})
    results = cljax.train(config, tmp_path / "whole")
    taken = scores(tmp_path / "whole")
    assert list(taken) == [5, 10, 15, 20]
    assert results["anytime_accuracy"] == pytest.approx(np.mean(list(taken.values())))
    chex.assert_trees_all_equal(*(saved_arrays(tmp_path / name) for name in ("whole", "plain")))

    signal_after_save(1, signal.SIGTERM, monkeypatch.setattr)
    with pytest.raises(Interrupted):
        cljax.train(config, tmp_path / "cut")
    assert cljax.train(config, tmp_path / "cut")["anytime_accuracy"] == results["anytime_accuracy"]
    assert scores(tmp_path / "cut") == taken


def test_a_score_is_of_the_tasks_so_far_with_a_head_solved_for_it(digits, tmp_path):
    fields = {"run.eval_steps": 2, "method.features": 30}  # 7 + 7 and 4 steps
    first, second = cljax.train(tiny_config("randumb", digits, fields), tmp_path)["accuracy_matrix"]
    taken = scores(tmp_path)
    assert (taken[14], taken[18]) == pytest.approx((first[0], np.mean(second)))
    assert taken[18] > 50  # which the first task's head cannot reach


def test_steps_on_the_buffer_do_not_count(digits, tmp_path):
    cljax.train(tiny_config("gdumb", digits, {"run.eval_steps": 5}), tmp_path)
    assert list(scores(tmp_path)) == [5, 10 + 6]  # 7 steps read the task, and then 6 the buffer
