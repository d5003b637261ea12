"""The worker that times cljax, through the loop that `cljax train` uses."""

import collections
import itertools
import os
import platform
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.speed.matrix_rate import best_rate, matrix_side
from benchmarks.speed.work import serve
from cljax.backends.allocator import keep_freed_memory

_COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"
_STEPS_A_TURN = 50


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


def in_turn(spec: str, variants: list[dict[str, Any]], rounds: int) -> dict[str, Any]:
    """After the first task, times the same few steps under each of `variants`, again and again.

    They take turns within one process, so a machine whose speed drifts slows all alike.

    Returns:
      For each stage and variant, the seconds of a step in each round.
    """
    from cljax.config import load_config, resolve
    from cljax.experiment.preparing import prepare
    from cljax.training.loop import Loop, Position, feeder_for

    def samples(overrides: dict[str, Any]) -> Iterator[dict[str, float]]:
        experiment = prepare(resolve(load_config(spec, overrides)))
        programs, options, tasks = (
            experiment.programs,
            experiment.options,
            experiment.training_tasks,
        )
        loop = Loop(programs, options, tasks, programs.init())
        collections.deque(loop.learn(tasks[0], Position()), maxlen=0)
        feeder, state = feeder_for(options, tasks, programs.mesh), loop.state
        windows = [(s.stage, next(feeder.windows(s, 0))[1]) for s in loop.schedules(tasks[0], 0)]
        while True:
            seconds = {}
            for stage, window in windows:
                began = time.perf_counter()
                state, *_ = programs.chunk(stage, state, window, 0, _STEPS_A_TURN)
                seconds[stage.name] = (time.perf_counter() - began) / _STEPS_A_TURN
            yield seconds

    timed = list(itertools.islice(zip(*map(samples, variants), strict=True), 1, rounds + 1))
    by_variant = list(zip(*timed, strict=True))
    return {"seconds": {n: [[each[n] for each in one] for one in by_variant] for n in timed[0][0]}}


if __name__ == "__main__":
    keep_freed_memory()  # as the command line does
    serve(describe, learn, in_turn)
