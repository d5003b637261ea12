"""Reads from a compiled program what it launches, what it exchanges and where the host waits."""

import collections
import dataclasses
import math
import re

import jax

_KINDS = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
# An asynchronous exchange is a `-start` and a `-done`, and the latter has the plain result.
_EXCHANGE = re.compile(rf" = (?P<result>.+?) (?P<kind>{_KINDS})(?:-done)?\((?P<rest>.*)")
_ARRAY = re.compile(r"(?:pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<sizes>[\d,]*)\]")
_SOURCE = re.compile(r'op_name="([^"]*)"')
_BATCH_NORM = re.compile(r"\b(bn\d*|downsample_1|BatchNorm_\d+)/")
_COMPUTATION = re.compile(r"^(?:ENTRY )?%?(?P<name>[\w.-]+) \(.*\{$(?P<body>(?s:.*?))^\}", re.M)
_INLINED = r" (?:fusion|[\w-]*reduce[\w-]*|[\w-]*scatter|sort)\(.*(?:calls|to_apply)=%?([\w.-]+)"
_INSTRUCTION = re.compile(r" = .+? (?P<opcode>[a-z][\w-]*)\((?P<rest>.*)")
_LAUNCHING = ("fusion", "custom-call", "copy", "sort", "convolution", "dot", "triangular-solve")
_LIBRARIES = {
    "cuSOLVER": "solver|triangularSolve|trsm",
    "cuDNN": "cudnn",
    "cuBLAS": "cublas",
    "callback": "callback",
}


@dataclasses.dataclass(frozen=True)
class Collective:
    """An exchange: its HLO name, its result's shapes and size on one device, and its origin."""

    kind: str
    shapes: tuple[tuple[int, ...], ...]
    nbytes: int
    source: str = ""

    @property
    def is_batch_norm(self) -> bool:
        """Whether it serves such layers alone. XLA joins the names of what it has combined."""
        return all(map(_BATCH_NORM.search, self.source.split(":")))


def collectives(program: jax.stages.Compiled) -> list[Collective]:
    """Lists each exchange once, also one that stands in a loop."""
    found = []
    for instruction in _EXCHANGE.finditer(program.as_text() or ""):
        shapes, nbytes = [], 0
        for array in _ARRAY.finditer(instruction["result"]):
            shapes.append(tuple(int(size) for size in array["sizes"].split(",") if size))
            nbytes += math.prod(shapes[-1]) * int(array["bits"] or 8) // 8
        source = "".join(_SOURCE.findall(instruction["rest"])[:1])
        found.append(Collective(instruction["kind"], tuple(shapes), nbytes, source))
    return found


def launches(program: jax.stages.Compiled) -> collections.Counter[str]:
    """Counts the calls to each of `cuDNN`, `cuBLAS` and `cuSOLVER`, and XLA's own under `XLA`.

    `round trip` counts the places where a GPU's host waits: branches, callbacks and loops of
    unknown length. The body of a loop counts once.
    """
    text, counts = program.as_text() or "", collections.Counter[str]()
    inlined = set(re.findall(_INLINED, text))
    for computation in _COMPUTATION.finditer(text):
        if computation["name"] in inlined:
            continue
        for opcode, rest in _INSTRUCTION.findall(computation["body"]):
            target = "".join(re.findall(r'custom_call_target="([^"]*)"', rest))
            kind = next((k for k, name in _LIBRARIES.items() if re.search(name, target)), "XLA")
            is_open_loop = opcode == "while" and "known_trip_count" not in rest
            if is_open_loop or opcode == "conditional" or kind == "callback":
                counts["round trip"] += 1
            elif opcode in _LAUNCHING:
                counts[kind] += 1
    return counts


def peak_bytes(program: jax.stages.Compiled) -> int:
    """On one device: the inputs, the results that do not take their place, and the temporaries."""
    sizes = program.memory_analysis()
    assert sizes is not None
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes
