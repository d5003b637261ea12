from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_to_its_end_and_trains(path, tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # these train enough for optimised programs to pay
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=None, startup_timeout=600)
    assert [*tmp_path.glob("runs/**/results.json"), *tmp_path.glob("*.onnx")]
