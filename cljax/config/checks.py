"""Checks a config, and fills in what depends on other fields."""

import json
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from cljax.config import tarc_protocol
from cljax.config.benchmarks import BENCHMARKS
from cljax.config.catalog import METHODS, is_users_own, method_fields
from cljax.config.schema import FIELDS, Field, flatten, nest
from cljax.errors import UserError, unknown


def known_fields(flat: Mapping[str, Any]) -> dict[str, Field]:
    """Returns the fields that a flat config may hold, given its method and its base."""
    fields = FIELDS | method_fields(str(flat.get("method.name", FIELDS["method.name"].default)))
    if "method.base" in fields and "method.base" in flat:
        fields |= method_fields(str(flat["method.base"]))
    return fields


def runs_users_code(flat: Mapping[str, Any]) -> bool:
    return any(is_users_own(str(flat.get(path, ""))) for path in ("method.name", "method.base"))


def resolve(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """Returns a checked and complete copy of `config`, or raises `UserError`."""
    flat = flatten(config)  # type: ignore[arg-type]
    fields = known_fields(flat)
    for path in sorted(flat.keys() - fields.keys()):
        if not (path.startswith("method.") and runs_users_code(flat)):
            raise unknown("config field", path, fields)
    flat = {path: field.default for path, field in fields.items()} | flat
    if flat["train.learning_rate"] is None:
        flat["train.learning_rate"] = tarc_protocol.learning_rate(flat)
    for path, field in fields.items():
        flat[path] = _checked(path, flat[path], field)
    _check_together(flat)
    return ConfigDict(nest(flat)).lock()


def _checked(path: str, value: Any, field: Field) -> Any:
    if field.kind is float and type(value) is int:
        value = float(value)
    is_stray_bool = isinstance(value, bool) and field.kind is not bool
    if is_stray_bool or not isinstance(value, field.kind) or not field.accepts(value):
        raise UserError(f"config.{path} is {value!r}, but must be {field.expected}.")
    return value


def _check_together(flat: Mapping[str, Any]) -> None:
    if flat["benchmark"] not in BENCHMARKS:
        raise unknown("benchmark", flat["benchmark"], BENCHMARKS)
    base = flat.get("method.base")
    if base in METHODS and METHODS[base].bases:
        raise UserError(f"{base} cannot be a base itself. Set method.base to one that it wraps.")
    is_fixed = base in METHODS and "buffer_update" not in METHODS[base].fields
    if is_fixed and flat.get("method.buffer_update") == "task_end":
        raise UserError(f"method.buffer_update=task_end needs the base er or rrr, not {base}.")
    if flat["model.pretrained"] and flat["model.init_from"]:
        raise UserError("Set model.pretrained or model.init_from, not both.")
    if flat["model.name"] == "convnet" and not flat["model.channels"]:
        raise UserError("A convnet needs at least one block. Set model.channels.")
    kind, num_tasks = flat["scenario.kind"], flat["scenario.num_tasks"]
    counts = flat["scenario.classes_per_task"]
    if kind != "split" and (
        counts or flat["scenario.class_order"] or flat["scenario.shuffle_classes"]
    ):
        raise UserError(
            f"A {kind} scenario has no class order and no classes per task. "
            "Drop those fields, or set scenario.kind=split."
        )
    if counts and len(counts) != num_tasks:
        raise UserError(
            f"scenario.classes_per_task lists {len(counts)} tasks, but scenario.num_tasks is "
            f"{num_tasks}. Make them agree."
        )
    if flat["scenario.class_order"] and flat["scenario.shuffle_classes"]:
        raise UserError("Set scenario.class_order or scenario.shuffle_classes, not both.")
    if kind == "mnist360" and (num_tasks != 1 or flat["train.epochs"] != 1):
        raise UserError(
            "MNIST-360 is one pass over one stream: scenario.num_tasks and train.epochs must be 1."
        )


def identity(config: ConfigDict) -> dict[str, Any]:
    """Returns the fields that decide a run's result, flat, as they come back from JSON."""
    flat = flatten(json.loads(json.dumps(config.to_dict())))
    return {path: value for path, value in flat.items() if not path.startswith("run.")}
