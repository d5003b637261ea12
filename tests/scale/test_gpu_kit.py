"""`python -m benchmarks.gpu`, with quick pieces in place of the long ones."""

import sys
from pathlib import Path

import pytest

from benchmarks.gpu import __main__ as kit

TESTS = """
from pathlib import Path

def test_good():
    with Path(__file__).with_name("calls").open("a") as file:
        file.write("x")

def test_bad():
    assert False
"""


@pytest.fixture
def call(tmp_path, monkeypatch):
    def with_pieces(pieces, *flags):
        monkeypatch.setattr(kit, "pieces", lambda *_: pieces)
        monkeypatch.setattr(sys, "argv", ["gpu", str(tmp_path / "out"), *flags])
        return kit.main(), (tmp_path / "out/summary.txt").read_text()

    return with_pieces


def test_a_piece_that_outlasts_the_call_is_left_and_a_finished_one_is_not_repeated(call):
    endless, failing = ["-c", "import time; time.sleep(600)"], ["-c", "exit(2)"]
    assert call({"first": ["-c", ""]})[0] == 0
    code, text = call({"first": failing, "second": endless, "third": failing}, "--minutes=0.005")
    assert code == 3 and "Left for the next call: second, third." in text
    code, text = call({"first": failing, "second": ["-c", ""], "third": failing})
    assert code == 1 and "third failed" in text and "first failed" not in text


def test_no_test_runs_twice_and_a_failure_is_remembered(call, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    (tmp_path / "test_two.py").write_text(TESTS)
    words = ["-m", "pytest", "-p", kit.ledger.__name__, str(tmp_path / "test_two.py")]
    for _ in range(2):
        code, text = call({"tests": words})
        assert code == 1 and "Tests: 1 passed, 1 failed" in text and "::test_bad" in text
        (tmp_path / "out/progress.json").unlink()  # as if the call had been cut short
    assert (tmp_path / "calls").read_text() == "x"
