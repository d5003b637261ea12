"""The TARC paper's networks, budgets and rates, shared by the methods that it compares."""

from collections.abc import Mapping
from typing import Any

from cljax.config.owm_protocol import DISJOINT_MNIST, NARROW

_MLP = {"model.name": "mlp", "run.eval_batch_size": 2000}
_DOMAIN = _MLP | {"train.batch_size": 128, "method.replay_batch_size": 128, "method.gamma": 0.6}
_RESNET = {
    "model.name": "resnet18",
    "model.standardize": True,
    "train.augment": True,
    "train.epochs": 50.0,
}
_SMALL_CONVNET = {
    "model.name": "convnet",
    "model.channels": (16, 32, 64),
    "run.eval_batch_size": 200,
}
_DOMAIN_IL = ("sample", "rot_mnist", "perm_mnist")
_WITH_ADAM = ("co2l", "pass", "simclr")
_SETTINGS: dict[str, dict[str, Any]] = {
    "sample": _DOMAIN | {"train.epochs": 5.0, "method.gamma": 0.2},
    "rot_mnist": _DOMAIN,
    "perm_mnist": _DOMAIN,
    "split_mnist": _MLP
    | {"train.batch_size": 10, "method.replay_batch_size": 10, "method.gamma": 0.6},
    "mnist360": _MLP | {"method.replay_batch_size": 16, "method.gamma": 0.5},
    "disjoint_mnist": DISJOINT_MNIST,
    "cifar10_small": NARROW,
    "images": NARROW | {"train.batch_size": 32, "method.gamma": 0.2},
    "imagenet100": _RESNET | {"run.eval_batch_size": 16},
    "stl10": _RESNET | {"train.epochs": 100.0, "run.eval_batch_size": 32},
    "tiny_imagenet": _RESNET | {"train.epochs": 100.0, "run.eval_batch_size": 64},
}


def settings(method: str, benchmark: str) -> dict[str, Any]:
    fields = dict(_SETTINGS.get(benchmark, _RESNET))
    is_mnist = fields["model.name"] == "mlp"
    if method in ("tarc", "tarc_plus") and benchmark != "mnist360":
        fields.setdefault("train.epochs", 2.0)  # one epoch for each of TARC's stages
    if benchmark not in _DOMAIN_IL:
        fields["method.logit_weight"] = 0.3
    elif method == "tarc_plus":
        fields["method.beta"] = 0.0  # tasks turn their images, so a turn has no fixed look
    if is_mnist:
        fields["method.least_area"] = 0.7  # a smaller crop may show another digit
    if benchmark == "sample" and method in ("icarl", "pass", "fetril"):
        fields["scenario.kind"] = "split"
    if method == "rrr":
        fields |= {"method.buffer_update": "task_end"} | (_SMALL_CONVNET if is_mnist else {})
    return fields


def learning_rate(config: Mapping[str, Any]) -> float:
    """Returns the SGD rate for a flat config. It depends on the base and on the buffer's size."""
    method = config.get("method.base", config["method.name"])
    buffer_size = config.get("method.buffer_size")
    without_memory = method in ("sgd", "joint")
    match config["benchmark"]:
        case _ if method in _WITH_ADAM:
            return 1e-3
        case "rot_mnist" if config["method.name"] == "tarc_plus" and method == "er":
            return 0.4  # the average of the weights absorbs the noise
        case benchmark if benchmark in _DOMAIN_IL:
            return 0.2 if without_memory or method in ("er", "der") or ":" in method else 0.1
        case "mnist360":
            return 0.1 if without_memory else 0.2
        case "split_mnist" if method == "er":
            return 0.01 if buffer_size == 200 else 0.1
        case "split_mnist":
            return 0.03
        case "images":
            return 0.02
        case "stl10" | "tiny_imagenet" if without_memory or buffer_size == 500:
            return 0.03
        case _ if method in ("der", "derpp"):
            return 0.03
        case _:
            return 0.1
