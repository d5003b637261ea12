"""Finds the methods, and their fields under `config.method`."""

import __future__

import ast
import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from cljax.config.declaring import Entry, fields_of
from cljax.config.schema import Field, text
from cljax.errors import UserError, unknown
from cljax.io.plugins import import_object

_LIGHT_IMPORTS = ("cljax.config", "collections", "typing")


def _declared_in(path: Path) -> dict[str, Entry]:
    """Runs only a file's definitions, because importing JAX would delay every command."""
    names: dict[str, Any] = {}
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.FunctionDef):
            node.body = node.body[-1:]  # it is never called, and less compiles faster
        is_light = isinstance(node, ast.ImportFrom) and str(node.module).startswith(_LIGHT_IMPORTS)
        if is_light or isinstance(node, ast.Assign | ast.FunctionDef):
            code = compile(
                ast.Module([node], []), path, "exec", __future__.annotations.compiler_flag
            )
            with contextlib.suppress(NameError):
                exec(code, names)
    return {
        name.removesuffix("_"): dataclasses.replace(
            function.entry,
            fields={key: field for key, field in fields_of(function).items() if field.expected},
            target=f"cljax.methods.{path.stem}:{name}",
        )
        for name, function in names.items()
        if hasattr(function, "entry")
    }


METHODS: dict[str, Entry] = {
    name: entry
    for path in sorted((Path(__file__).parents[1] / "methods").glob("[a-z]*.py"))
    for name, entry in _declared_in(path).items()
}


def is_users_own(name: str) -> bool:
    """Whether a name has the form `file.py:name` or `module:name`."""
    return ":" in name


def entry_of(name: str, imports: bool = True) -> Entry:
    """Without `imports`, no user's code is run, and nothing is known of a user's method."""
    if not is_users_own(name):
        if name not in METHODS:
            raise unknown("method", name, METHODS)
        return METHODS[name]
    if not imports:
        return Entry(target=name)
    if not callable(function := import_object(name)):
        raise UserError(f"{name} is no function. Name the one that builds the method.")
    declared = getattr(function, "entry", Entry())
    return dataclasses.replace(declared, fields=fields_of(function), target=name)


def paths_of(entry: Entry, wrapper: Entry | None = None) -> dict[str, str]:
    """Maps a method's parameters to fields. A name that its wrapper has too gets `base_`."""
    taken = wrapper.fields if wrapper else ()
    return {key: f"method.{'base_' * (key in taken)}{key}" for key in entry.fields}


def used_fields(name: str, base: str = "", imports: bool = True) -> dict[str, Field]:
    """Returns the fields of a method and of its base, by full path."""
    entry = entry_of(name, imports)
    fields = {path: entry.fields[key] for key, path in paths_of(entry).items()}
    if entry.bases or base:
        base = base or entry.bases[0]
        below = entry_of(base, imports)
        fields["method.base"] = text(base)
        fields |= {path: below.fields[key] for key, path in paths_of(below, entry).items()}
    return fields


def method_fields(name: str, base: str = "", imports: bool = True) -> dict[str, Field]:
    """Adds the fields of the other bases, so that a config has them before its base is chosen."""
    fields: dict[str, Field] = {}
    for other in entry_of(name, imports).bases:
        fields = used_fields(name, other) | fields
    return fields | used_fields(name, base, imports)
