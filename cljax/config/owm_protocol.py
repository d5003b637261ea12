"""The networks and budgets of the OWM and S²C²IL papers."""

from typing import Any

_FULL = {
    "model.name": "convnet",
    "model.hidden": (1000, 1000),
    "model.use_bias": False,
    "model.standardize": True,
    "train.epochs": 25.0,
    "train.batch_size": 64,
    "train.learning_rate": 0.02,
}
_S2C2IL = {"model.kernel_size": 3, "train.learning_rate": 0.1}
NARROW = _FULL | {"model.channels": (16, 32, 64), "model.hidden": (400, 400)}
DISJOINT_MNIST = {
    "model.name": "mlp",
    "model.hidden": (800,),
    "train.epochs": 20.0,
    "train.batch_size": 40,
    "run.eval_batch_size": 1000,
}
_MNIST = NARROW | {"train.epochs": 3.0, "method.pretext_epochs": 2.0, "method.smoothing_epochs": 1}
# The blur slows learning, so that on OWM's budget the last classes are never predicted.
_S2C2IL_SAMPLE = {"train.epochs": 5.0, "train.learning_rate": 0.03, "method.smoothing_epochs": 2}
_CIFAR10_CURRICULUM = {"method.sigma": 1.0, "method.sigma_ratio": 0.9}
# Two fifths of the papers' 25 epochs, at a rate chosen on validation data.
_SMALL_BUDGET = {
    "train.epochs": 10.0,
    "train.learning_rate": 0.03,
    "method.smoothing_epochs": 4,
    "method.pretext_epochs": 4.0,
}


def settings(method: str, benchmark: str) -> dict[str, Any]:
    is_s2c2il = method == "s2c2il"
    common = {"method.smoothing": is_s2c2il, "method.sigma": 0.9, "method.sigma_ratio": 0.95}
    full = common | _FULL | (_S2C2IL if is_s2c2il else {})
    match benchmark:
        case "sample":
            budget = _S2C2IL_SAMPLE if is_s2c2il else {}
            return common | _MNIST | budget | {"scenario.kind": "split"}
        case "split_mnist" | "rot_mnist" | "perm_mnist" | "mnist360":
            return common | _MNIST | ({"train.epochs": 1.0} if benchmark == "mnist360" else {})
        case "disjoint_mnist" if is_s2c2il:  # the pretext needs convolutions
            return common | _MNIST
        case "disjoint_mnist":
            return DISJOINT_MNIST | {
                "train.learning_rate": 0.2,
                "method.restart_momentum": False,
                "method.clip_first": True,
                "method.dense_alpha": (0.9, 0.6),
                "method.dense_alpha_decay": (0.001, 1.0),
            }
        case "cifar10_small":
            return common | NARROW | _CIFAR10_CURRICULUM | _SMALL_BUDGET
        case "images":
            return common | NARROW | {"train.batch_size": 16, "method.pretext_epochs": 5.0}
        case "cifar10":
            return full | _CIFAR10_CURRICULUM
        case "svhn":
            return full | {"method.penalty_a": 5.0, "method.penalty_b": 12.0}
        case "imagenet100":
            return full | {"run.eval_batch_size": 32}
        case _:
            return full
