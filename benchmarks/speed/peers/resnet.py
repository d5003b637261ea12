"""ResNet-18 for small images, trained by SGD in a plain PyTorch loop."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.speed.peers.common import Learn, Reservoir, Task, crop_and_flip, descend, sgd


def _conv_and_norm(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _conv_and_norm(inputs, outputs, 3, stride)
        self.second = _conv_and_norm(outputs, outputs, 3, 1)
        self.shortcut = _conv_and_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        return self.second(self.first(maps).relu_()).add_(self.shortcut(maps)).relu_()


def resnet18(task: Task) -> nn.Module:
    work = task.work
    widths = [work["model.width"] * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    return nn.Sequential(
        _conv_and_norm(work.image_shape[2], widths[0], 3, 1),
        nn.ReLU(inplace=True),
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], work.classes),
    ).to(task.device, memory_format=torch.channels_last)


def resnet(task: Task) -> Learn:
    work, model = task.work, task.prepared(resnet18(task))
    optimizer = sgd(model, work)

    def learn() -> tuple[int, float]:
        for images, labels in task.batches(work.steps):
            loss = cross_entropy(model(task.standardize(images)), labels)
            descend(optimizer, loss)
        return work.steps, loss.item()

    return learn


def online_er(task: Task) -> Learn:
    """ER with crops and flips."""
    work, model, buffer = task.work, task.prepared(resnet18(task)), Reservoir(task)
    optimizer = sgd(model, work)

    def learn() -> tuple[int, float]:
        for batch in task.batches(work.steps):
            images, labels = buffer.with_replay(*batch)
            loss = cross_entropy(model(task.standardize(crop_and_flip(images))), labels)
            descend(optimizer, loss)
            buffer.add(*batch)
        return work.steps, loss.item()

    return learn


def scoring(task: Task) -> Learn:
    """Labels the task's test images. It returns their number, and the share that is wrong."""
    model = resnet18(task).eval()

    @torch.inference_mode()
    def score() -> tuple[int, float]:
        batches = task.test_images.split(task.work["run.eval_batch_size"])
        guesses = torch.cat([model(task.standardize(images)).argmax(1) for images in batches])
        return len(guesses), (guesses != task.test_labels).float().mean().item()

    return score
