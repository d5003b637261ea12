"""The worker that times cljax, through the loop that `cljax train` uses."""

import collections
import os
import platform
import time
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.speed.matrix_rate import best_rate, matrix_side
from benchmarks.speed.work import serve
from cljax.backends.allocator import keep_freed_memory

_COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"


def describe() -> dict[str, Any]:
    """Names the machine, and measures its FLOP/s on a product of float32 matrices."""
    device = jax.devices()[0]
    side = matrix_side(device.platform)
    left, right = jax.random.normal(jax.random.key(0), (2, side, side))
    product = jax.jit(jnp.matmul)
    where = f"{os.cpu_count()} CPU cores" if device.platform == "cpu" else device.device_kind
    return {
        "platform": device.platform,
        "summary": f"JAX {jax.__version__} and Python {platform.python_version()} on {where}",
        "rate": best_rate(lambda: product(left, right).block_until_ready(), side),
    }


def learn(spec: str, overrides: dict[str, Any], repeats: int, every_task: bool) -> dict[str, Any]:
    """Learns the first task or every task, and then times `repeats` more of the last one.

    Its images are then on the device, as the peers' are, and everything has been compiled.
    """
    from cljax.config import load_config, resolve
    from cljax.experiment.preparing import prepare
    from cljax.training.loop import Loop, Position

    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration_secs, **_: events.append(event)
    )
    config = resolve(load_config(spec, overrides))
    experiment = prepare(config)
    programs, tasks = experiment.programs, experiment.training_tasks[: None if every_task else 1]
    loop = Loop(programs, experiment.options, experiment.training_tasks, programs.init())
    for index, task in enumerate(tasks):
        collections.deque(loop.learn(task, Position(index)), maxlen=0)
        if every_task:
            experiment.score(loop.state)

    seconds, steps, loss = collections.defaultdict(list), collections.Counter[str](), None
    for index in range(len(tasks), len(tasks) + repeats):
        ends, steps = {}, collections.Counter[str]()
        jax.block_until_ready(loop.state)
        began = time.perf_counter()
        for chunk in loop.learn(tasks[-1], Position(index)):
            ends[chunk.stage_name] = time.perf_counter()
            steps[chunk.stage_name] += chunk.steps
            loss = float(chunk.metrics["loss"][-1]) if "loss" in chunk.metrics else loss
        jax.block_until_ready(loop.state)
        ends[chunk.stage_name] = time.perf_counter()  # the task's end counts for its last stage
        for stage, end in ends.items():
            seconds[stage].append(end - began)
            began = end
    return {
        "seconds": seconds,
        "steps": steps,
        "loss": loss,
        "compile_seconds": programs.stopwatch.seconds().get("compile"),
        "compilations": events.count(_COMPILATION_EVENT),
        "device_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
    }


if __name__ == "__main__":
    keep_freed_memory()  # as the command line does
    serve(describe, learn)
