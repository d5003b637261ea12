"""Argument parsing that fails with one line."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from cljax.errors import UserError

_OVERRIDE = "--config."


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        hint = "Fields are set as --config.FIELD=VALUE. " if "unrecognized" in message else ""
        raise UserError(f"{message[0].upper()}{message[1:]}. {hint}See {self.prog} --help.")


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out `--config.FIELD=VALUE` and `--config.FIELD VALUE`. A bare flag means True."""
    remaining, others, overrides = list(argv), [], {}
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith(_OVERRIDE):
            others.append(argument)
            continue
        path, has_value, value = argument.removeprefix(_OVERRIDE).partition("=")
        if not has_value:
            is_bare = not remaining or remaining[0].startswith("--")
            value = "True" if is_bare else remaining.pop(0)
        overrides[path] = value
    return others, overrides
