"""Everything that a config determines before training: tasks, method and compiled programs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from cljax.core import State
from cljax.data.dataset import load_dataset
from cljax.data.images import ImageFormat
from cljax.data.scenarios import make_tasks
from cljax.data.tasks import DataSpec, Task, describe, pooled
from cljax.evaluation.metrics import accuracy
from cljax.methods.build import build_method
from cljax.training.devices import make_mesh, to_host
from cljax.training.programs import Programs
from cljax.training.stopwatch import Stopwatch


@dataclasses.dataclass(frozen=True)
class Experiment:
    """`tasks` are scored; `lessons` are trained on: the same tasks, or all of them pooled."""

    config: ConfigDict
    tasks: Sequence[Task]
    lessons: Sequence[Task]
    spec: DataSpec
    data_record: dict[str, Any]
    programs: Programs

    @property
    def is_class_incremental(self) -> bool:
        return self.config.scenario.kind == "split"

    def score(self, state: State, untrained: bool = False) -> tuple[list[float], list[float]]:
        """Returns each task's accuracy among the classes seen so far, and among its own."""
        classes = np.arange(self.spec.num_classes)
        seen = to_host(state.seen_classes) | untrained
        batch_size = min(
            self.config.run.eval_batch_size, max(len(task.test) for task in self.tasks)
        )
        among_seen, among_own = [], []
        for task in self.tasks:
            own = np.isin(classes, task.classes)
            if not (own & seen).any():  # no answer can be right
                among_seen.append(0.0)
                continue
            logits = self.programs.logits(state, task.test, batch_size)
            among_seen.append(accuracy(logits, task.test.labels, seen))
            among_own.append(accuracy(logits, task.test.labels, own))
        return among_seen, among_own


def wanted_format(config: ConfigDict) -> ImageFormat:
    return ImageFormat(config.data.image_size, config.data.image_size, config.data.channels)


def prepare(config: ConfigDict) -> Experiment:
    """Reads the data and builds the method. Every mistake in a resolved config shows here."""
    stopwatch, mesh = Stopwatch(), make_mesh(config.run.devices)
    with stopwatch.timing("data"):
        data = load_dataset(config.data, wanted_format(config), config.run.resident_mb)
        tasks, class_names = make_tasks(
            config.scenario, data.train, data.test, data.class_names, config.seed
        )
        spec = describe(tasks[0], class_names)
        method = build_method(config, spec)
        # Test images are read after every task, so transform them only once where they fit.
        if sum(task.test.nbytes for task in tasks) <= config.run.resident_mb * 2**20:
            tasks = [dataclasses.replace(task, test=task.test.in_memory()) for task in tasks]
    lessons = [pooled(tasks)] if method.pools_tasks else tasks
    programs = Programs(method, mesh, config.seed, stopwatch)
    return Experiment(config, tasks, lessons, spec, data.record, programs)
