"""OWM as a plain PyTorch loop, with one rank-1 update of a projector for each patch."""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed.peers.common import Learn, Task
from benchmarks.speed.work import Work


def _edges_repeated(maps: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        return functional.pad(maps, (1, 1, 1, 1), mode="replicate")
    # The compiler fails on that padding's gradient when channels come last.
    maps = torch.cat([maps[:, :, :1], maps, maps[:, :, -1:]], 2)
    return torch.cat([maps[..., :1], maps, maps[..., -1:]], 3)


class Network(nn.Module):
    def __init__(self, work: Work) -> None:
        super().__init__()
        side, _, colours = work.image_shape
        self.kernel, self.dropout = work["model.kernel_size"], work["model.dropout"]
        channels = [colours, *work["model.channels"]]
        self.convs = nn.ModuleList(
            nn.Conv2d(*pair, self.kernel, bias=False) for pair in itertools.pairwise(channels)
        )
        for _ in self.convs:
            side = (side + 3 - self.kernel) // 2
        widths = [side**2 * channels[-1], *work["model.hidden"], work.classes]
        self.denses = nn.ModuleList(
            nn.Linear(*pair, bias=False) for pair in itertools.pairwise(widths)
        )
        for weight in self.parameters():
            nn.init.xavier_normal_(weight)

    def forward(self, maps: Tensor) -> tuple[list[Tensor], Tensor]:
        """Returns each convolution's input, and the last maps."""
        inputs = []
        for conv in self.convs:
            inputs.append(maps.detach())
            maps = conv(_edges_repeated(maps))
            # ReLU commutes with both, and has a quarter of the values after the pooling.
            maps = functional.max_pool2d(functional.dropout(maps, self.dropout), 2).relu()
        return inputs, maps

    def layers(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Returns each layer's input and each dense layer's output, of which the last is logits.

        The dense layers are never compiled, which would hide their outputs' gradients.
        """
        inputs, maps = self(images)
        outputs: list[Tensor] = []
        for dense in self.denses:
            inputs.append(outputs[-1].relu() if outputs else maps.flatten(1))
            outputs.append(dense(inputs[-1]))
        return inputs, outputs


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """A projector does not survive TF32."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    yield
    torch.set_float32_matmul_precision(before)


def _take_in(projector: Tensor, row: Tensor, alpha: float) -> None:
    k = projector @ row
    projector.addr_(k / (alpha + row @ k), k, alpha=-1)


def owm(task: Task, on_inputs: bool = False) -> Learn:
    """Multiplies each gradient by P, as published or, for dense layers, their inputs."""
    work = task.work
    model = Network(work).to(task.device, memory_format=torch.channels_last)
    task.prepared(model)
    weights, convs = list(model.parameters()), len(model.convs)
    projectors = [torch.eye(weight[0].numel(), device=task.device) for weight in weights]
    decays = [work["method.conv_alpha_decay"]] * convs + work["method.dense_alpha_decay"]

    def project(layer: int, inputs: Tensor, gradient: Tensor, alpha: float) -> Tensor:
        """`gradient` is that of a convolution's weight, or of a dense layer's output."""
        projector, mean = projectors[layer], inputs.mean(0)
        if layer < convs:
            padded = functional.pad(mean, (1, 1, 1, 1))
            for patch in functional.unfold(padded, model.kernel, stride=2).T.contiguous():
                _take_in(projector, patch, alpha)
            projected = (gradient.flatten(1) @ projector).view(gradient.shape)
            return projected.contiguous(memory_format=torch.channels_last)
        _take_in(projector, mean, alpha)
        return gradient.T @ (inputs @ projector) if on_inputs else gradient.T @ inputs @ projector

    def learn() -> tuple[int, float]:
        rate, momentum = work["train.learning_rate"], work["method.momentum"]
        optimizer = torch.optim.SGD(weights, rate, momentum, fused=True)
        for step, (images, labels) in enumerate(task.batches(work.steps)):
            inputs, outputs = model.layers(task.standardize(images))
            loss = functional.cross_entropy(outputs[-1], labels)
            gradients = torch.autograd.grad(loss, [*weights[:convs], *outputs])
            with torch.no_grad(), _full_precision():
                for layer, weight in enumerate(weights):
                    alpha = decays[min(layer, len(decays) - 1)] ** (step / work.steps)
                    weight.grad = project(layer, inputs[layer], gradients[layer], alpha)
            nn.utils.clip_grad_norm_(weights, work["method.clip_norm"])
            optimizer.step()
        return work.steps, loss.item()

    return learn


def owm_on_inputs(task: Task) -> Learn:
    return owm(task, on_inputs=True)
