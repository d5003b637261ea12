"""Decides which examples each step gets, from the seed, the task and the stage alone."""

import dataclasses
import functools
import math

import numpy as np

from cljax.backends.randomness import generator
from cljax.core import Stage
from cljax.data.tasks import Task


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The batches of one stage in one task. Each epoch shows every example once.

    If an epoch's last batch would be less than half full, the last two share their examples evenly.
    """

    task: Task
    task_index: int
    stage: Stage
    seed: int
    batch_size: int
    max_steps: int = 0

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.task.train) / self.batch_size)

    @property
    def first_batch(self) -> int:
        return round(self.stage.start * self.steps_per_epoch)

    @property
    def steps(self) -> int:
        end = round((self.stage.start + self.stage.epochs) * self.steps_per_epoch)
        steps = self.stage.steps or max(end - self.first_batch, 1)
        return min(steps, self.max_steps or steps)

    @property
    def stream_steps(self) -> int:
        """The number of steps that train on the task's data. It is 0 for a stage on memory."""
        return 0 if self.stage.steps else self.steps

    @property
    def tested_steps(self) -> list[int]:
        """The steps that `Stage.after_test` follows: those that end an epoch or the stage."""
        if not self.stage.after_test:
            return []
        return [*range(self.steps_per_epoch, self.steps, self.steps_per_epoch), self.steps]

    def batches(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the example indices [K, B], with −1 for padding, and epochs [K] of `steps`."""
        epochs, batches = np.divmod(self.first_batch + steps, self.steps_per_epoch)
        order = functools.cache(self._order)
        rows = [order(epoch)[batch] for epoch, batch in zip(epochs.tolist(), batches, strict=True)]
        return np.stack(rows), epochs.astype(np.int32)

    def unlabelled_rows(self, steps: np.ndarray) -> np.ndarray:
        """Returns indices [K, B] of the task's unlabelled images, drawn with replacement."""
        assert self.task.unlabelled
        name, size = f"unlabelled {self.stage.name}", len(self.task.unlabelled)
        randoms = (generator(self.seed, name, self.task_index, step) for step in steps.tolist())
        return np.stack([random.integers(size, size=self.batch_size) for random in randoms])

    def _order(self, epoch: int) -> np.ndarray:
        size = len(self.task.train)
        rows = np.full(self.steps_per_epoch * self.batch_size, -1, np.int32)
        random = generator(self.seed, f"shuffle {self.stage.name}", self.task_index, epoch)
        rows[:size] = np.arange(size) if self.task.is_stream else random.permutation(size)
        batches = rows.reshape(-1, self.batch_size)
        remainder = size % self.batch_size
        # A full-sized step on a handful of images can undo much of the epoch, right at its end.
        if len(batches) > 1 and 0 < remainder < self.batch_size / 2:
            shares = np.array_split(rows[size - remainder - self.batch_size : size].copy(), 2)
            batches[-2:] = -1
            for batch, share in zip(batches[-2:], shares, strict=True):
                batch[: len(share)] = share
        return batches
