"""The analytic method's settings, chosen on validation data."""

from typing import Any

DEFAULT_BACKBONE = "timm/resnet50.a1_in1k"
_PATCHES = {"train.batch_size": 250, "run.eval_batch_size": 250, "run.log_steps": 20}
_PRETRAINED = {
    "model.pretrained": DEFAULT_BACKBONE,
    "train.batch_size": 16,
    "run.eval_batch_size": 16,
}


def settings(method: str, benchmark: str) -> dict[str, Any]:
    if benchmark in ("images", "imagenet100"):
        return _PRETRAINED
    if benchmark == "sample":
        return _PATCHES | {"scenario.kind": "split", "method.filters": 64}
    if "mnist" in benchmark or benchmark == "cifar10_small":
        return _PATCHES | {"method.filters": 128, "method.mirror": benchmark == "cifar10_small"}
    return _PATCHES | {
        "method.filters": 320,
        "method.mirror": benchmark != "svhn",
        "method.ridges": (0.003, 0.01, 0.03, 0.1),
        "method.held_out_per_class": 100 if benchmark in ("cifar10", "svhn") else 25,
        "train.batch_size": 500,
    }
