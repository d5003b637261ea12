"""Reads from a compiled program what its devices exchange."""

import dataclasses
import math
import re

import jax

_KINDS = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
# An asynchronous exchange is a `-start` and a `-done`, and the latter has the plain result.
_INSTRUCTION = re.compile(rf" = (?P<result>.+?) (?P<kind>{_KINDS})(?:-done)?\(")
_ARRAY = re.compile(r"(?:pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<sizes>[\d,]*)\]")


@dataclasses.dataclass(frozen=True)
class Collective:
    """One exchange: its HLO name, and the shapes and total size of its result on one device."""

    kind: str
    shapes: tuple[tuple[int, ...], ...]
    nbytes: int


def collectives(program: jax.stages.Compiled) -> list[Collective]:
    """Lists each exchange once, also one that stands in a loop."""
    found = []
    for instruction in _INSTRUCTION.finditer(program.as_text() or ""):
        shapes, nbytes = [], 0
        for array in _ARRAY.finditer(instruction["result"]):
            shapes.append(tuple(int(size) for size in array["sizes"].split(",") if size))
            nbytes += math.prod(shapes[-1]) * int(array["bits"] or 8) // 8
        found.append(Collective(instruction["kind"], tuple(shapes), nbytes))
    return found
