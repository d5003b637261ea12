"""Stores small runs and a model as this version writes them, for later versions to open.

    PYTHONPATH=tests python tests/formats/write_archive.py

Run it once for each format version, and never replace an archive.
"""

import contextlib
import json
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
from saves import comparable_config, saved_arrays, signal_after_save
from support import write_digits

import cljax
from cljax.errors import Interrupted
from cljax.io.storage import FORMAT_VERSION

METHODS = {"er+tarc": {"model.frozen": ("backbone.dense0",)}, "owm+s2c2il": {}}


def write_run(method):
    """A run that is stopped in its second task, and the same run finished."""
    config = comparable_config(method, "digits.npz", {"model.hidden": (8, 8)} | METHODS[method])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        signal_after_save(1, signal.SIGTERM, patch.setattr)
        cljax.train(config, f"stopped/{method}")
    shutil.copytree(f"stopped/{method}", f"finished/{method}")
    cljax.train(config, f"finished/{method}")
    np.savez(f"{method}.npz", **saved_arrays(f"finished/{method}"))


def main():
    archive = Path(__file__).resolve().parent / f"version{FORMAT_VERSION}"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_digits("digits.npz")
        for method in METHODS:
            write_run(method)
        cljax.learn("model", "digits.npz", overrides={"model.pretrained": "", "method.filters": 4})
        images = np.load("digits.npz")["x_test"]
        answers = {
            name: [each[1:3] for each in cljax.load(name).predict(images)]
            for name in ("model", *(f"finished/{method}" for method in METHODS))
        }
        Path("answers.json").write_text(json.dumps(answers))
        shutil.make_archive(str(archive), "zip")


if __name__ == "__main__":
    main()
