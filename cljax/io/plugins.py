"""Imports users' own Python files: configs and methods."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from cljax.backends.randomness import address
from cljax.errors import UserError, first_line


def import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_cljax_{address(str(path.resolve()))}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"There is no Python file {path}. Check the path.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses look their module up there
    try:
        spec.loader.exec_module(module)
    except (SyntaxError, ImportError, NameError) as error:
        raise UserError(f"{path} cannot be imported: {first_line(error)}.") from error
    return module


def import_object(target: str) -> Any:
    """Returns the object named by `file.py:name` or `package.module:name`."""
    place, _, name = target.rpartition(":")
    if not place:
        raise UserError(f"{target!r} cannot be imported. Write it as file.py:function.")
    try:
        module = (
            import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
        )
    except (ModuleNotFoundError, TypeError) as error:
        raise UserError(f"{target!r} cannot be imported: {first_line(error)}.") from error
    if not hasattr(module, name):
        raise UserError(f"{place} defines no {name!r}. Name the function that builds the method.")
    return getattr(module, name)
