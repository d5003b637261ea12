"""What the peers share. Data stays on the device, and no step waits for the host."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.speed.work import Work

# Learns a task, and returns the number of steps and the last loss.
Learn = Callable[[], tuple[int, float]]


class Task:
    """The exported task, with uint8 images [N, C, H, W] that lie channels last in memory."""

    def __init__(self, work: Work, device: torch.device, compiles: bool = False) -> None:
        self.work, self.device, self._compiles = work, device, compiles
        with np.load(work.arrays) as stored:
            arrays = {name: torch.from_numpy(stored[name]).to(device) for name in stored}
        self.images, self.labels = arrays["x_train"].permute(0, 3, 1, 2), arrays["y_train"].long()
        self.test_images, self.test_labels = arrays["x_test"].permute(0, 3, 1, 2), arrays["y_test"]
        self._mean, self._std = 255 * torch.tensor([work.mean, work.std], device=device)

    def prepared(self, model: nn.Module) -> nn.Module:
        if self._compiles:
            model.compile(dynamic=False)
        return model

    def standardize(self, images: Tensor) -> Tensor:
        inputs = (images - self._mean[:, None, None]) / self._std[:, None, None]
        return inputs.contiguous(memory_format=torch.channels_last)

    def batches(self, steps: int) -> Iterator[tuple[Tensor, Tensor]]:
        size = self.work["train.batch_size"]
        orders = (torch.randperm(len(self.labels), device=self.device) for _ in itertools.count())
        all_rows = itertools.chain.from_iterable(order.split(size) for order in orders)
        for rows in itertools.islice(all_rows, steps):
            yield self.images.index_select(0, rows), self.labels.index_select(0, rows)


class Reservoir:
    def __init__(self, task: Task) -> None:
        capacity = task.work["method.buffer_size"]
        self._images = task.images.new_zeros(capacity, *task.images.shape[1:])
        self._labels = task.labels.new_zeros(capacity)
        self._replayed, self._offered = task.work["method.replay_batch_size"], 0
        self._random = np.random.default_rng(0)

    def with_replay(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        filled = min(self._offered, len(self._labels))
        slots = torch.randperm(filled, device=labels.device)[: self._replayed]
        return (
            torch.cat([images, self._images.index_select(0, slots)]),
            torch.cat([labels, self._labels.index_select(0, slots)]),
        )

    def add(self, images: Tensor, labels: Tensor) -> None:
        """The draws are made on the host, which then knows that most batches change nothing."""
        earlier, capacity = self._offered + np.arange(len(labels)), len(self._labels)
        drawn = np.where(earlier < capacity, earlier, self._random.integers(earlier + 1))
        self._offered += len(labels)
        if winners := {int(drawn[row]): int(row) for row in np.flatnonzero(drawn < capacity)}:
            slots, rows = torch.tensor([*winners.items()]).to(labels.device, non_blocking=True).T
            self._images[slots], self._labels[slots] = images[rows], labels[rows]


def crop_and_flip(images: Tensor, padding: int = 4) -> Tensor:
    """One gather for the whole batch [B, C, H, W], with a draw for each image."""
    size, _, side, _ = images.shape
    padded = nn.functional.pad(images, (padding,) * 4).permute(0, 2, 3, 1)
    rows, columns = torch.randint(2 * padding + 1, (2, size, 1)) + torch.arange(side)
    columns = torch.where(torch.rand(size, 1) < 0.5, columns.flip(1), columns)
    cropped = padded[torch.arange(size)[:, None, None], rows[:, :, None], columns[:, None]]
    return cropped.permute(0, 3, 1, 2)


def mlp(work: Work) -> nn.Sequential:
    """The backbone, without a head."""
    layers = [nn.Flatten()]
    for inputs, outputs in itertools.pairwise([math.prod(work.image_shape), *work["model.hidden"]]):
        layer = nn.Linear(inputs, outputs)
        nn.init.xavier_uniform_(layer.weight)
        layers += [layer, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


def classifier(work: Work) -> nn.Sequential:
    return mlp(work).append(nn.Linear(work["model.hidden"][-1], work.classes))


def sgd(model: nn.Module, work: Work) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), work["train.learning_rate"], fused=True)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
