import shutil

import numpy as np
import pytest
from PIL import Image

import cljax
from cljax.cli import main

NAMES = ["zero", "香蕉", '<b>"it\'s" & $HOME', "-3"]


@pytest.fixture(scope="session")
def teach(tiny_vit):
    """`cljax.learn` with a backbone that needs no download."""
    fields = {"model.pretrained": tiny_vit}
    return lambda *given, **options: cljax.learn(*given, overrides=fields, **options)


@pytest.fixture(scope="session")
def _shop(digits, teach, tmp_path_factory):
    root, data = tmp_path_factory.mktemp("shop"), np.load(digits)
    for part in ("train", "test"):
        for index, (image, digit) in enumerate(
            zip(data[f"x_{part}"], data[f"y_{part}"], strict=True)
        ):
            folder = root / ("test" if part == "test" else f"call{digit // 2 + 1}") / NAMES[digit]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{index}.png")
    teach(root / "model", root / "call1").learn(root / "call2")
    return root


@pytest.fixture
def shop(_shop, tmp_path, monkeypatch):
    """The folder of the photos. The working folder has a copy of the model that learned them."""
    shutil.copytree(_shop / "model", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    return _shop


@pytest.fixture
def cli(capsys):
    def run(*arguments, code=0):
        assert main(list(map(str, arguments))) == code
        return capsys.readouterr()

    return run
