"""ResNet-18 for small images, trained by SGD in a plain PyTorch loop."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.speed.peers.common import Learn, Task, descend, sgd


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


def resnet(task: Task) -> Learn:
    work = task.work
    widths = [work["model.width"] * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    model = nn.Sequential(
        _conv_and_norm(work.image_shape[2], widths[0], 3, 1),
        nn.ReLU(inplace=True),
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], work.classes),
    ).to(task.device, memory_format=torch.channels_last)
    optimizer = sgd(model, work)

    def learn() -> tuple[int, float]:
        for images, labels in task.batches(work.steps):
            loss = cross_entropy(model(task.standardize(images)), labels)
            descend(optimizer, loss)
        return work.steps, loss.item()

    return learn
