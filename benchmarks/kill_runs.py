"""Kills runs with SIGKILL at random moments, and checks that each still ends bit for bit the same.

    python benchmarks/kill_runs.py --kills 100

The runs are tiny and save after every chunk of steps, so that many kills land inside a save. A run
is restarted and killed again until it ends. The exit code is 1 if any run differs.
"""

import argparse
import collections
import gc
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import cljax
from cljax.data.sources import bundled
from cljax.reporting.tables import table

_SMALL = {
    "scenario.kind": "split",
    "scenario.num_tasks": 2,
    "model.hidden": (16, 16),
    "train.epochs": 2,
    "train.batch_size": 8,
    "train.learning_rate": 0.05,
    "run.log_steps": 4,
    "run.checkpoint_seconds": 0,
}
METHODS: dict[str, dict[str, Any]] = {
    "tarc": {"method.gamma": 0.5, "method.buffer_size": 20, "method.replay_batch_size": 8},
    "si": {},
    "s2c2il": {"model.channels": (4, 4, 8), "method.pretext_epochs": 1},
}
PHASES = ("starting", "saving", "training")

# Children are forked from a server that has imported JAX but not started it.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["cljax.experiment.run", "matplotlib.figure"])


def write_digits(path: Path) -> None:
    """Digits 0 to 3 at 14×14, with 24 training and 10 test images each."""
    arrays: dict[str, Any] = {}
    with np.load(bundled("mnist_sample.npz")) as sample:
        for part, count in (("train", 24), ("test", 10)):
            labels = sample[f"y_{part}"]
            rows = np.concatenate([np.flatnonzero(labels == digit)[:count] for digit in range(4)])
            arrays[f"x_{part}"] = sample[f"x_{part}"][rows, ::2, ::2]
            arrays[f"y_{part}"] = labels[rows]
    np.savez(path, **arrays)


def train(method: str, source: Path, workdir: Path, phases: Connection) -> None:
    """The child: an ordinary run that reports when each save begins and ends."""
    from cljax.experiment.checkpoints import Checkpoints

    gc.freeze()  # a collection would copy all the pages that are shared with the server
    os.dup2(os.open(f"{workdir}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    save = Checkpoints._commit

    def reported_save(*arguments: Any) -> None:
        phases.send("saving")
        save(*arguments)
        phases.send("training")

    Checkpoints._commit = reported_save  # type: ignore[method-assign, assignment]
    overrides = _SMALL | METHODS[method] | {"data.source": str(source)}
    cljax.train(cljax.load_config(method, overrides), workdir)


class Attempt:
    """One process on a run. `seconds` has the length of each phase that it has got through."""

    def __init__(self, method: str, source: Path, workdir: Path) -> None:
        self._pipe, childs_end = _CONTEXT.Pipe(duplex=False)
        self._process = _CONTEXT.Process(target=train, args=(method, source, workdir, childs_end))
        self._process.start()
        childs_end.close()
        self._log = Path(f"{workdir}.log")
        self.phase, self._since = "starting", time.monotonic()
        self.seconds: dict[str, list[float]] = collections.defaultdict(list)

    def next_phase(self) -> bool:
        """Waits for it. False once the process has gone."""
        try:
            phase = self._pipe.recv()
        except EOFError:
            return False
        now = time.monotonic()
        self.seconds[self.phase].append(now - self._since)
        self.phase, self._since = phase, now
        return True

    def kill_after(self, seconds: float) -> None:
        self._process.join(seconds)
        self._process.kill()

    def was_killed(self) -> bool:
        """Waits for the end. `phase` is then the one that the process ended in."""
        while self.next_phase():
            pass
        self._process.join()
        if self._process.exitcode not in (0, -9):
            sys.exit(f"A run failed:\n{self._log.read_text()}")
        return self._process.exitcode == -9


def outcome(workdir: Path) -> dict[str, Any]:
    """The bytes of every array of the last checkpoint, and the accuracy matrix."""
    from orbax.checkpoint import v1 as ocp

    saves = (path for path in (workdir / "checkpoints").iterdir() if path.name.isdecimal())
    path = max(saves, key=lambda path: int(path.name))
    stored: Any = ocp.metadata(path).metadata
    arrays: Any = ocp.load(path, {name: np.empty(x.shape, x.dtype) for name, x in stored.items()})
    matrix = json.loads((workdir / "results.json").read_text())["accuracy_matrix"]
    return {name: array.tobytes() for name, array in arrays.items()} | {"matrix": matrix}


def kill_runs(method: str, kills: int, folder: Path, chance: random.Random) -> dict[str, int]:
    """Returns the kills by phase, the number of runs, and how many of them ended the same."""
    source = folder / "digits.npz"
    reference = Attempt(method, source, folder / method)
    reference.was_killed()
    expected = outcome(folder / method)
    lengths = {phase: float(np.median(seconds)) for phase, seconds in reference.seconds.items()}
    counts = dict.fromkeys((*PHASES, "runs", "same"), 0)
    while kills:
        counts["runs"] += 1
        workdir = folder / f"{method}-{counts['runs']}"
        while True:
            attempt = Attempt(method, source, workdir)
            if kills:
                for _ in range(chance.randrange(7)):  # from the start to after the third save
                    attempt.next_phase()
                attempt.kill_after(chance.uniform(0, lengths[attempt.phase]))
            if not attempt.was_killed():
                break
            kills -= 1
            counts[attempt.phase] += 1
            lengths["starting"] = min([lengths["starting"], *attempt.seconds["starting"]])
        counts["same"] += outcome(workdir) == expected
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="shared among the methods")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, methods = random.Random(arguments.seed), arguments.methods
    rows, are_same = [["Method", *(f"Kills while {name}" for name in PHASES), "Runs", "Same"]], True
    with tempfile.TemporaryDirectory() as folder:
        # The uninterrupted run compiles for all the others.
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{folder}/compiled")
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        os.environ["CLJAX_CACHE_DIR"] = f"{folder}/cache"
        write_digits(Path(folder) / "digits.npz")
        for index, method in enumerate(methods):
            share = len(range(index, arguments.kills, len(methods)))
            counts = kill_runs(method, share, Path(folder), chance)
            rows.append([method, *map(str, counts.values())])
            are_same &= counts["same"] == counts["runs"]
    print(table(rows))
    return 0 if are_same else 1


if __name__ == "__main__":
    sys.exit(main())
