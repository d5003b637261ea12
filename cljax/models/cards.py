"""What a checkpoint's JSON files say of its architecture and its preprocessing."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from PIL.Image import Resampling

RESNETS: dict[str, dict[str, Any]] = {
    "resnet18": {"depths": (2, 2, 2, 2)},
    "resnet50": {"depths": (3, 4, 6, 3), "bottleneck": True},
}
_TIMM_VIT = re.compile(r"vit_(tiny|small|base|large)_patch(8|16|32)_(224|384)")
# Width, depth and heads.
_TIMM_SIZES = {
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
}
_TIMM_ARGUMENTS = {"embed_dim", "depth", "num_heads", "mlp_ratio", "patch_size", "img_size"}
# What Transformers' two configs and their image processors assume where a file is silent.
_USUAL = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "mlp_ratio": 4,
}
_USUAL_BY_TYPE: dict[str, dict[str, Any]] = {
    "vit": {"patch_size": 16, "layer_norm_eps": 1e-12, "intermediate_size": 3072},
    "dinov2": {"patch_size": 14, "layer_norm_eps": 1e-6},
}
_REQUIRED = {"hidden_act": "gelu", "qkv_bias": True, "use_swiglu_ffn": False, "num_channels": 3}


class Unsupported(Exception):
    """Its text names the architecture."""


@dataclasses.dataclass(frozen=True)
class Card:
    """A model's architecture and preprocessing.

    Attributes:
      framing: as `ImageFormat`'s, as are `crop` and `interpolation`.
      options: for a ViT, the attributes of the module.
      revision: the hub's commit; empty for a folder.
    """

    architecture: str
    side: int
    crop: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bicubic"
    framing: str = "timm"
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    revision: str = ""


def timm_card(config: Mapping[str, Any]) -> Card:
    name, inputs = config["architecture"], config["pretrained_cfg"]
    side = inputs["input_size"][-1]
    # timm scales the short side to ⌊side / crop_pct⌋ and then crops.
    crop = side / math.floor(side / inputs["crop_pct"])
    interpolation = Resampling[inputs.get("interpolation", "bicubic").upper()].name.lower()
    framing = "stretch" if inputs.get("crop_mode") == "squash" else "timm"
    options = {} if name in RESNETS else _timm_options(name, config)
    mean, std = tuple(inputs["mean"]), tuple(inputs["std"])
    return Card(name, side, crop, mean, std, interpolation, framing, options)


def _timm_options(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    if not (match := _TIMM_VIT.fullmatch(name)):
        raise Unsupported(name)
    given = {"global_pool": config.get("global_pool", "token")} | config.get("model_args", {})
    for key in sorted(given.keys() - _TIMM_ARGUMENTS - {"num_classes"}):
        if (key, given[key]) != ("global_pool", "token"):
            raise Unsupported(f"{name} with {key}={given[key]}")
    usual = dict(zip(("embed_dim", "depth", "num_heads"), _TIMM_SIZES[match[1]], strict=True))
    given = usual | {"mlp_ratio": 4, "patch_size": int(match[2]), "img_size": int(match[3])} | given
    return {
        "width": given["embed_dim"],
        "depth": given["depth"],
        "heads": given["num_heads"],
        "hidden": int(given["embed_dim"] * given["mlp_ratio"]),
        "patch_size": given["patch_size"],
        "grid": given["img_size"] // given["patch_size"],
    }


def transformers_options(config: Mapping[str, Any]) -> dict[str, Any]:
    if (name := config["model_type"]) not in _USUAL_BY_TYPE:
        raise Unsupported(f"{name} of Transformers")
    for key, value in _REQUIRED.items():
        if config.get(key, value) != value:
            raise Unsupported(f"{name} with {key}={config[key]}")
    given, is_dino = _USUAL | _USUAL_BY_TYPE[name] | dict(config), name == "dinov2"
    width = given["hidden_size"]
    return {
        "width": width,
        "depth": given["num_hidden_layers"],
        "heads": given["num_attention_heads"],
        "hidden": int(width * given["mlp_ratio"]) if is_dino else given["intermediate_size"],
        "patch_size": given["patch_size"],
        "grid": given["image_size"] // given["patch_size"],
        "resizing": "transformers",
        "epsilon": given["layer_norm_eps"],
        "layer_scale": is_dino,
    }


def transformers_card(name: str, options: Mapping[str, Any], processor: Mapping[str, Any]) -> Card:
    """ViT's processor stretches the image. DINOv2's scales its short side, and crops."""
    is_dino, size = name == "dinov2", processor.get("size", 224)
    keeps_shape = is_dino if isinstance(size, int) else "shortest_edge" in size
    scaled = _side(size)
    is_cropped = processor.get("do_center_crop", is_dino)
    side = _side(processor.get("crop_size", 224)) if is_cropped else scaled
    mean, std = (tuple(processor.get(key, (0.5,) * 3)) for key in ("image_mean", "image_std"))
    if not processor.get("do_normalize", True):
        mean, std = (0.0,) * 3, (1.0,) * 3
    interpolation = Resampling(processor.get("resample", 3 if is_dino else 2)).name.lower()
    framing = "transformers" if keeps_shape else "stretch"
    return Card(name, side, side / scaled, mean, std, interpolation, framing, options)


def _side(size: int | Mapping[str, int]) -> int:
    return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]
