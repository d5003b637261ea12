"""Child processes with their own devices. They are forked from a server that has imported JAX but
not started it, which saves each of them several seconds."""

import contextlib
import gc
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import jax

from cljax import cli

# Only so that a hang fails its test, however slow the machine.
PATIENCE_SECONDS = 900

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["cljax.experiment.run", "matplotlib.figure", "pytest"])


def _set_up(devices, environment):
    gc.freeze()  # a collection would copy all the pages that are shared with the server
    gc.set_threshold(100_000, 20, 100)  # as in conftest.py
    os.environ.update(environment)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_disable_most_optimizations", True)  # compiles faster


def worker(devices):
    """Returns an executor with one process, which has that many virtual devices."""
    return ProcessPoolExecutor(1, _CONTEXT, _set_up, (devices, dict(os.environ)))


def _main(words, devices, environment, log, prepare):
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    _set_up(devices, environment)
    if prepare:
        prepare()
    exit_code = cli.main(words)
    jax.distributed.shutdown()  # JAX does it at exit, which a forked child skips
    sys.exit(exit_code)


def run_commands(commands, folder, devices=1, prepare=None):
    """Runs `cljax` commands side by side, and returns each one's exit code and output.

    `prepare` maps a command's index to a function that its process calls first.
    """
    logs = [folder / f"output{index}.txt" for index in range(len(commands))]
    processes = []
    with contextlib.ExitStack() as stack:
        for index, (words, log) in enumerate(zip(commands, logs, strict=True)):
            log.write_text("")
            arguments = words, devices, dict(os.environ), log, (prepare or {}).get(index)
            processes.append(_CONTEXT.Process(target=_main, args=arguments))
            processes[-1].start()
            stack.callback(processes[-1].kill)
        for process in processes:
            process.join(PATIENCE_SECONDS)
        return [(p.exitcode, log.read_text()) for p, log in zip(processes, logs, strict=True)]


def train_words(config, folder, workdir):
    """Writes `config` to a file in `folder`, and returns the arguments that train it."""
    path = folder / "config_file.py"
    path.write_text(
        "from ml_collections import ConfigDict\n"
        f"def get_config(): return ConfigDict({config.to_dict()!r})\n"
    )
    return ["--config", str(path), "--workdir", str(workdir)]
