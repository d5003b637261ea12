"""The example of docs/own-method.md, run as that page says."""

import json
from pathlib import Path

import pytest

from cljax.cli import main

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "anchor.py"
AS_METHOD = [f"--config={EXAMPLE}"]
AS_BASE = ["--config=tarc", f"--config.method.base={EXAMPLE}:anchor"]


@pytest.fixture
def train(digits, tmp_path):
    common = [f"--config.data.source={digits}", "--config.scenario.num_tasks=2"]
    common += ["--config.model.hidden=16", "--config.train.batch_size=8"]
    return lambda *flags: main(["train", "--workdir", str(tmp_path), *common, *flags])


def test_the_page_shows_the_example_as_it_is():
    assert EXAMPLE.read_text() in (ROOT / "docs" / "own-method.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("flags", "stages"),
    [(AS_METHOD, {"supervised"}), (AS_BASE, {"contrastive", "supervised"})],
    ids=["method", "base"],
)
def test_the_example_trains_with_its_penalty(flags, stages, train, tmp_path):
    assert train(*flags, "--config.method.strength=0.5") == 0
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert {row["stage"] for row in rows} == stages | {"evaluation"}
    first, second = (row["penalty"] for row in rows if row["stage"] == "supervised")
    assert first == 0 < second
    assert json.loads((tmp_path / "config.json").read_text())["method"]["strength"] == 0.5


@pytest.mark.parametrize("flags", [AS_METHOD, AS_BASE], ids=["method", "base"])
def test_a_misspelt_field_of_the_example_is_refused(flags, train, tmp_path, capsys):
    assert train(*flags, "--config.method.strenght=1") == 2
    assert "Did you mean 'method.strength'" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
