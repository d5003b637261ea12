"""Every config field, with its default and the values that it accepts."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from cljax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Field:
    """With no `expected`, any value passes, and `kind` only says how to read typed text."""

    default: Any
    kind: type
    expected: str
    accepts: Callable[[Any], bool] = lambda value: True

    def checked(self, name: str, value: Any) -> Any:
        if not self.expected:
            return value
        if self.kind is float and type(value) is int:
            value = float(value)
        is_stray_bool = isinstance(value, bool) and self.kind is not bool
        if is_stray_bool or not isinstance(value, self.kind) or not self.accepts(value):
            raise UserError(f"{name} is {value!r}, but must be {self.expected}.")
        return value


def whole(default: int, least: int = 1, most: int = 2**31 - 1) -> Field:
    expected = f"a whole number from {least} to {most}"
    return Field(default, int, expected, lambda value: least <= value <= most)


def positive(default: float | None) -> Field:
    return Field(default, float, "a number above 0", lambda value: 0 < value < math.inf)


def weight(default: float) -> Field:
    return Field(default, float, "a number of at least 0", lambda value: 0 <= value < math.inf)


def share(default: float) -> Field:
    return Field(default, float, "a number from 0 to 1", lambda value: 0 <= value <= 1)


def fraction(default: float) -> Field:
    return Field(default, float, "a number from 0 to below 1", lambda value: 0 <= value < 1)


def switch(default: bool) -> Field:
    return Field(default, bool, "True or False")


def text(default: str = "") -> Field:
    return Field(default, str, "text")


def choice(default: Any, *others: Any) -> Field:
    options = (default, *others)
    expected = "one of " + ", ".join(map(str, options))
    return Field(default, type(default), expected, lambda value: value in options)


def sizes(*default: int) -> Field:
    def accepts(values: tuple[Any, ...]) -> bool:
        return all(type(value) is int and value > 0 for value in values)

    return Field(default, tuple, "whole numbers above 0, such as (4,2,2)", accepts)


def rates(*default: float) -> Field:
    def accepts(values: tuple[Any, ...]) -> bool:
        are_rates = all(type(value) in (int, float) and 0 < value < math.inf for value in values)
        return are_rates and len(values) > 0

    return Field(default, tuple, "numbers above 0, such as (0.1,1)", accepts)


def _are_texts(values: tuple[Any, ...]) -> bool:
    return all(isinstance(value, str) for value in values)


def _is_network(name: str) -> bool:
    return name in ("mlp", "convnet", "resnet18", "vit") or ":" in name


_FIRST_FIELDS: dict[str, Field] = {
    "benchmark": text("sample"),
    "seed": whole(0, least=0),
    "data.source": text("mnist_sample"),
    "data.test_source": text(),
    "data.test_fraction": fraction(0.2),
    "data.validation_fraction": fraction(0.0),
    "data.image_size": whole(0, least=0, most=1024),
    "data.channels": choice(0, 1, 3),
    "data.class_list": text(),
    "data.skip_unreadable": switch(False),
    "scenario.kind": choice("split", "rotated", "permuted", "mnist360", "domains", "blurry"),
    "scenario.num_tasks": whole(5, most=10_000),
    "scenario.classes_per_task": sizes(),
    "scenario.class_order": Field((), tuple, "class names or indices, such as (3,1,0,2)"),
    "scenario.shuffle_classes": switch(False),
    "model.name": Field(
        "mlp", str, "one of mlp, convnet, resnet18, vit, or file.py:Module", _is_network
    ),
    "model.pretrained": text(),
    "model.init_from": text(),
    "model.hidden": sizes(100, 100),
    "model.channels": sizes(64, 128, 256),
    "model.kernel_size": choice(2, 1, 3),
    "model.dropout": fraction(0.2),
    "model.width": whole(64, most=1024),
    "model.use_bias": switch(True),
    "model.standardize": switch(False),
    "model.dtype": choice("float32", "bfloat16"),
    "train.epochs": positive(1.0),
    "train.batch_size": whole(32, most=65_536),
    "train.learning_rate": positive(None),
    "train.augment": switch(False),
    "train.max_steps": whole(0, least=0),
    "method.name": text("er"),
    # The `run` section says how to compute, not what, so a resumed run may change it.
    "run.checkpoint_seconds": weight(300.0),
    "run.log_steps": whole(200, most=100_000),
    "run.eval_batch_size": whole(200, most=65_536),
    "run.resident_mb": whole(512, least=0),
    "run.keep_tasks": switch(False),
    "run.profile": switch(False),
    "run.devices": whole(0, least=0),
}
# New fields go here. At its default, one counts in no digest, so that runs keep their folders.
LATER_FIELDS: dict[str, Field] = {
    "code": text(),
    "data.classes": choice("auto", "top", "leaf", "path"),
    "data.path_column": text(),
    "data.label_column": text(),
    "data.class_names": text(),
    "data.encoding": text(),
    "data.value_range": Field(
        (), tuple, "two numbers, such as (0,4095)", lambda ends: {*map(type, ends)} <= {int, float}
    ),
    "model.stem": choice("cifar", "imagenet"),
    "model.frozen": Field((), tuple, "names of layers, such as (backbone,)", _are_texts),
    "train.optimizer": choice("sgd", "adam", "adamw"),
    "train.momentum": fraction(0.0),
    "train.weight_decay": weight(0.0),
    "train.schedule": choice("constant", "cosine", "steps"),
    "train.milestones": sizes(),
    "train.warmup_epochs": weight(0.0),
    "train.first_epochs": weight(0.0),
    "scenario.order_seed": whole(-1, least=-1),
    "scenario.shots": whole(0, least=0),
    "scenario.blur": fraction(0.1),
    "scenario.domain_order": Field((), tuple, "names of domains, such as (amazon,dslr)"),
    "run.eval_steps": whole(0, least=0),
    "data.train_per_class": whole(0, least=0),
    "data.test_per_class": whole(0, least=0),
    "model.depth": whole(6, most=64),
    "model.heads": whole(2, most=64),
    "model.patch_size": whole(4, most=64),
    "model.lora_rank": whole(0, least=0, most=1024),
    "model.input_size": whole(0, least=0, most=1024),
    "model.raw_inputs": switch(False),
    "run.trackers": Field(
        (),
        tuple,
        "wandb, mlflow or both",
        lambda names: all(n in ("wandb", "mlflow") for n in names),
    ),
}
FIELDS = _FIRST_FIELDS | LATER_FIELDS


def plain(value: Any) -> Any:
    """Turns NumPy's numbers into Python's, and lists, ranges and arrays into tuples."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, list | tuple | range) else value


def is_storable(value: Any) -> bool:
    """Whether it comes back from `config.json` as it is."""
    if isinstance(value, tuple):
        return all(map(is_storable, value))
    return isinstance(value, int | float | str | None)


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns `{"a": {"b": 1}}` into `{"a.b": 1}`, with `plain` values."""

    def walk() -> Iterator[tuple[str, Any]]:
        for key, value in nested.items():
            if hasattr(value, "items"):
                yield from flatten(value, f"{prefix}{key}.").items()
            else:
                yield prefix + key, plain(value)

    return dict(walk())


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    nested: dict[str, Any] = {}
    for path, value in flat.items():
        *sections, key = path.split(".")
        section = nested
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = value
    return nested
