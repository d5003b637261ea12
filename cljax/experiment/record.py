"""Collects a run's measurements during training, and turns them into its results."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
from typing import Any

import jax
import numpy as np

import cljax
from cljax.core import State
from cljax.errors import Diverged
from cljax.experiment import metrics
from cljax.experiment.experiment import Experiment
from cljax.experiment.logs import MetricsLog
from cljax.experiment.lost_classes import warn_of_classes, warn_of_unstored_classes
from cljax.experiment.states import finite_copy
from cljax.io.storage import FORMAT_VERSION
from cljax.training.devices import describe_mesh
from cljax.training.loop import Chunk, Position

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


@dataclasses.dataclass
class History:
    """A run's progress and measurements so far. It is saved with each checkpoint.

    Attributes:
      position: where in its tasks and stages the run is.
      steps: the number of steps taken.
      matrix: for each finished task, the accuracy on every task.
      task_il_row: the latest accuracy on each task among its own classes only.
      untrained: the untrained network's accuracy on each task, for forward transfer.
      anytime: the accuracies measured within tasks.
      flops: the floating-point operations of training. It is None if the run began in format 1.
    """

    position: Position = dataclasses.field(default_factory=Position)
    steps: int = 0
    matrix: list[list[float]] = dataclasses.field(default_factory=list)
    task_il_row: list[float] = dataclasses.field(default_factory=list)
    untrained: list[float] | None = None
    anytime: list[float] = dataclasses.field(default_factory=list)
    flops: int | None = None


class Record:
    """Records a run in memory. Its subclass `StoredRecord` also writes the run to a folder.

    Call `open` before training and `close` after it.
    """

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.history = experiment, History()
        self._stopwatch, self._log = experiment.programs.stopwatch, MetricsLog(None, 0, 0)

    def open(self) -> State:
        """Returns the state to start training from."""
        experiment, state = self.experiment, self.experiment.programs.init()
        self.history.flops = 0
        if not experiment.is_class_incremental and len(experiment.training_tasks) > 1:
            with self._stopwatch.timing("evaluation"):
                self.history.untrained, _ = experiment.score(state, untrained=True)
        return state

    def tracking(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context within which the metrics are also sent to the trackers."""
        return contextlib.nullcontext()

    def add_chunk(self, chunk: Chunk) -> None:
        self._log.add_chunk(chunk)
        self.history.position, self.history.steps = chunk.position, self._log.steps

    def add_flops(self, flops: int) -> None:
        if self.history.flops is not None:
            self.history.flops += flops

    def score_within_task(self, index: int, state: State) -> None:
        with self._stopwatch.timing("evaluation"):
            self.history.anytime.append(self.experiment.score_so_far(state, index))
        self._log.add_row(index, "anytime", {"accuracy": self.history.anytime[-1]})

    def test_epoch(self, index: int, state: State) -> float:
        """Logs and returns the test accuracy that a stage's `after_test` receives."""
        with self._stopwatch.timing("evaluation"):
            accuracy = self.experiment.score_so_far(state, index)
        self._log.add_row(index, "epoch_choice", {"accuracy": accuracy})
        return accuracy

    def end_task(self, index: int, state: State) -> None:
        """Evaluates the state on all tasks, and adds the row to the accuracy matrix."""
        experiment, history = self.experiment, self.history
        with self._stopwatch.timing("evaluation"):
            row, history.task_il_row, never_predicted = experiment.evaluate(state)
        history.matrix.append(row)
        history.position = Position(task=index + 1)
        learned = row if experiment.programs.method.pools_tasks else row[: index + 1]
        self._log.add_row(index, "evaluation", {"accuracy": float(np.mean(learned))}, by_task=row)
        if index + 1 == len(experiment.training_tasks):
            names = experiment.spec.class_names
            warn_of_unstored_classes(state, names)
            warn_of_classes("No test image is ever given %s.", never_predicted, names)

    def save(self, state: State, place: str) -> None:
        """Checks that the state is finite, and stores it. `place` appears in the error if not."""
        try:
            with self._stopwatch.timing("checkpoints"):
                self._store(state)
        except Diverged as error:
            raise Diverged(
                f"In {place}, after {self.history.steps} steps in all, {error}. The last good "
                "checkpoint is kept.\nStart again with a lower learning rate or a weaker penalty."
            ) from error

    def _store(self, state: State) -> None:
        finite_copy(state, lambda name: name not in self.experiment.programs.frozen)

    def close(self) -> None:
        self._log.flush()

    def publish(self) -> dict[str, Any]:
        """Returns the results, with the types that they have when read from `results.json`."""
        return json.loads(json.dumps(_results(self.experiment, self.history)))


def _results(experiment: Experiment, history: History) -> dict[str, Any]:
    """Returns the content of `results.json`."""
    matrix, untrained, anytime = history.matrix, history.untrained, history.anytime
    seconds = experiment.programs.stopwatch.seconds()
    has_task_il = experiment.is_class_incremental
    tasks = [
        {
            "classes": [experiment.spec.class_names[label] for label in task.classes],
            "train_size": len(task.train),
            "test_size": len(task.test),
            "transformation": task.transformation,
        }
        for task in experiment.tasks
    ]
    return {
        "format_version": FORMAT_VERSION,
        "accuracy_matrix": matrix,
        "final_accuracy": metrics.final_accuracy(matrix),
        "average_incremental_accuracy": metrics.average_incremental_accuracy(matrix),
        **metrics.pooled_accuracies(matrix, [len(task.test) for task in experiment.tasks]),
        "anytime_accuracy": float(np.mean(anytime)) if anytime else None,
        "backward_transfer": metrics.backward_transfer(matrix),
        "forward_transfer": metrics.forward_transfer(matrix, untrained) if untrained else None,
        "forgetting": metrics.forgetting(matrix),
        "task_il_accuracy": float(np.mean(history.task_il_row)) if has_task_il else None,
        "looked_at_test_data": experiment.programs.method.looks_at_test_data(len(matrix)),
        "tasks": tasks,
        "model": _sizes(experiment.programs.abstract_state(len(matrix) - 1)),
        "config": experiment.config.to_dict(),
        "data": experiment.data_record,
        "environment": {
            "cljax": cljax.__version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in _PACKAGES},
            "cpu_count": os.cpu_count(),
            **describe_mesh(experiment.programs.mesh),
        },
        "seconds": seconds | {"total": round(sum(seconds.values()), 3)},
        "training_flops": history.flops,
    }


def _sizes(state: State) -> dict[str, int]:
    """Returns the number of parameters, and the bytes in the method's memory."""
    return {
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(state.params)),
        "memory_bytes": sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state.memory)),
    }
