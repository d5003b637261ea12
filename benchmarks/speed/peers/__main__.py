"""The worker that times a peer."""

import importlib.metadata
import math
import time
from typing import Any

import torch

from benchmarks.speed.matrix_rate import best_rate, matrix_side
from benchmarks.speed.peers.avalanche_er import avalanche_er
from benchmarks.speed.peers.common import Task
from benchmarks.speed.peers.er import er
from benchmarks.speed.peers.owm import owm, owm_on_inputs
from benchmarks.speed.peers.resnet import online_er, resnet, scoring
from benchmarks.speed.peers.tarc import tarc
from benchmarks.speed.work import Work, serve

_PEERS: dict[str, Any] = {
    peer.__name__: peer
    for peer in (avalanche_er, er, online_er, owm, owm_on_inputs, resnet, scoring, tarc)
}


def _device(kind: str) -> torch.device:
    torch.manual_seed(0)
    if kind == "cpu":
        torch.set_flush_denormal(True)  # as XLA does; arithmetic on them is very slow
        return torch.device("cpu")
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default
    return torch.device("cuda")


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def describe(kind: str) -> dict[str, Any]:
    device, side = _device(kind), matrix_side(kind)
    left, right, product = torch.randn(3, side, side, device=device)

    def multiply() -> None:
        torch.mm(left, right, out=product)
        _wait(device)

    avalanche = importlib.metadata.version("avalanche-lib")
    return {
        "summary": f"PyTorch {torch.__version__} and Avalanche {avalanche}",
        "rate": best_rate(multiply, side),
    }


def learn(
    name: str, work: dict[str, Any], repeats: int, kind: str, compiles: bool
) -> dict[str, Any]:
    """Learns the task once to warm up, and then times it `repeats` times."""
    device, seconds = _device(kind), []
    learn_task = _PEERS[name](Task(Work(**work), device, compiles))
    for _ in range(repeats + 1):
        _wait(device)
        began = time.perf_counter()
        steps, loss = learn_task()
        _wait(device)
        seconds.append(time.perf_counter() - began)
    if not math.isfinite(loss):
        raise SystemExit(f"The peer {name} diverged, so its time means nothing.")
    return {
        "seconds": seconds[1:],
        "steps": steps,
        "loss": loss,
        "device_bytes": torch.cuda.max_memory_allocated() if device.type == "cuda" else None,
    }


if __name__ == "__main__":
    serve(describe, learn)
