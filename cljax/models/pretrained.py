"""timm's pretrained ResNets, read from safetensors without PyTorch."""

import dataclasses
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import unflatten_dict
from PIL.Image import Resampling

from cljax.core import PyTree
from cljax.errors import UserError, first_line
from cljax.models.resnet import ResNet

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "resnet18": {"depths": (2, 2, 2, 2)},
    "resnet50": {"depths": (3, 4, 6, 3), "bottleneck": True},
}
_BATCH_NORM = {
    "weight": ("params", "scale"),
    "bias": ("params", "bias"),
    "running_mean": ("batch_stats", "mean"),
    "running_var": ("batch_stats", "var"),
}


@dataclasses.dataclass(frozen=True)
class Card:
    """A model's architecture and preprocessing, from its `config.json`."""

    architecture: str
    side: int
    crop: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bicubic"


def pretrained_backbone(architecture: str) -> ResNet:
    return ResNet(imagenet_stem=True, **ARCHITECTURES[architecture])


def _fetch(name: str, file: str) -> Path:
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not (folder / file).is_file():
            raise UserError(f"{folder} lacks {file}. Copy it there from the model's page.")
        return folder / file
    import huggingface_hub  # slow to import

    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except Exception as error:  # the hub, its HTTP client and the disk share no base class
        raise UserError(
            f"{name} is not a folder, and the Hugging Face hub did not provide it "
            f"({type(error).__name__}).\nCheck the name, or put its config.json and "
            "model.safetensors into a folder and set model.pretrained to that."
        ) from error


def read_card(name: str) -> Card:
    """`name` is a folder, or a model on the Hugging Face hub such as timm/resnet18.a1_in1k."""
    path = _fetch(name, "config.json")
    try:
        config = json.loads(path.read_bytes())
        inputs = config["pretrained_cfg"]
        side = inputs["input_size"][-1]
        # timm scales the short side to ⌊side / crop_pct⌋ and then crops.
        crop = side / math.floor(side / inputs["crop_pct"])
        mean, std = tuple(inputs["mean"]), tuple(inputs["std"])
        interpolation = Resampling[inputs.get("interpolation", "bicubic").upper()].name.lower()
        card = Card(config["architecture"], side, crop, mean, std, interpolation)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not the config of a timm model. Use one of timm's.") from error
    if card.architecture not in ARCHITECTURES:
        raise UserError(
            f"{name} is a {card.architecture}. Use a {' or a '.join(ARCHITECTURES)} from timm."
        )
    return card


def read_weights(name: str) -> dict[str, PyTree]:
    """Returns the backbone's `params` and `batch_stats`, and the ImageNet `head`, for Flax."""
    path = _fetch(name, "model.safetensors")
    try:
        tensors = safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Fetch it again.") from error
    flat: dict[tuple[str, ...], np.ndarray] = {}
    for key, stored in tensors.items():
        # `layer1.0.downsample.1.bias` is the bias of `layer1_0/downsample_1`.
        *layers, kind = re.sub(r"\.(\d+)", r"_\1", key).split(".")
        tensor = stored.astype(np.float32)
        if layers == ["fc"]:
            flat["head", "kernel" if kind == "weight" else "bias"] = tensor.T
        elif tensor.ndim == 4:
            flat["params", *layers, "kernel"] = tensor.transpose(2, 3, 1, 0)
        elif kind in _BATCH_NORM:
            flat[_BATCH_NORM[kind][0], *layers, _BATCH_NORM[kind][1]] = tensor
    return unflatten_dict(flat)
