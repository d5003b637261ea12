"""Reads `METHOD[:BENCHMARK]` or `FILE.py[:BENCHMARK]`, and overrides from the command line."""

import ast
import inspect
import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from cljax.config.catalog import METHODS
from cljax.config.checks import known_fields, runs_users_code
from cljax.config.schema import flatten, nest
from cljax.errors import UserError, first_line, unknown
from cljax.io.plugins import import_file


def load_config(spec: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns the config that `--config SPEC` names.

    Args:
      spec: such as `tarc`, `tarc:cifar10` or `configs/tarc.py:cifar10`.
      overrides: values by dotted path. Text is converted to the field's type.
    """
    name, benchmark = re.split(r":(?=[^:/\\]*$)", spec + ("" if has_benchmark(spec) else ":"))
    config = _run_config_file(_find(name), benchmark)
    return with_overrides(config, overrides or {})


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    flat = flatten(config)  # type: ignore[arg-type]
    fields = known_fields(flat | dict(overrides))
    for path, value in overrides.items():
        # The fields of a user's method are its function's parameters, checked when it is built.
        is_own = re.fullmatch(r"method\.\w+", path) and runs_users_code(flat | dict(overrides))
        if path not in flat and path not in fields and not is_own:
            raise unknown("config field", path, flat)
        kind = fields[path].kind if path in fields else type(flat.get(path))
        flat[path] = _parse(value, kind) if isinstance(value, str) else value
    return ConfigDict(nest(flat))


def has_benchmark(spec: str) -> bool:
    # The colon of a Windows drive is followed by a path separator.
    return re.search(r":[^:/\\]*$", spec) is not None


def _find(name: str) -> Path:
    if name.endswith(".py"):
        return Path(name)
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return Path(str(resources.files("cljax.configs") / f"{name}.py"))


def _run_config_file(path: Path, benchmark: str) -> ConfigDict:
    get_config = getattr(import_file(path), "get_config", None)
    if get_config is None:
        raise UserError(f"{path} defines no get_config(). See configs/tarc.py for an example.")
    if benchmark and not inspect.signature(get_config).parameters:
        raise UserError(f"get_config() in {path} takes no benchmark. Drop ':{benchmark}'.")
    try:
        config = get_config(benchmark) if benchmark else get_config()
    except (AttributeError, KeyError, TypeError) as error:  # how ml-collections refuses a field
        raise UserError(f"get_config() in {path} failed: {first_line(error)}.") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() in {path} must return a ConfigDict, as make_config does.")
    return config


def _parse(typed: str, kind: type) -> Any:
    """Converts typed text. What cannot be converted stays text, for `resolve` to refuse."""
    if kind is str:
        return typed
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}.get(typed.lower(), typed)
    if kind is tuple:
        items = (item.strip() for item in typed.strip().strip("()[]").split(","))
        return tuple(_parse(item, object) for item in items if item)
    try:
        value = ast.literal_eval(typed)
    except (ValueError, SyntaxError):
        return typed
    return value if isinstance(value, int | float | str | None) else typed
