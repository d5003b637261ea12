"""Experience replay in Avalanche, at its cheapest: ready tensors, and no transforms or metrics.

Its reservoir is updated once after each task, rather than at every step.
"""

import torch

from benchmarks.speed.peers.common import Learn, Task, classifier, crop_and_flip, sgd
from benchmarks.speed.peers.resnet import resnet18


class _Augmenting(torch.nn.Module):
    """The ResNet, with the plain loop's crops, which are faster than Avalanche's transforms."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.network, self._standardize = resnet18(task), task.standardize

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(self._standardize(crop_and_flip(255 * images)))


def avalanche_er(task: Task) -> Learn:
    # Slow to import, and the other peers' memory should not count it.
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import as_classification_dataset
    from avalanche.training import Naive, ReservoirSamplingBuffer
    from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin

    work = task.work
    count = work.steps * work["train.batch_size"]
    labels = task.labels[:count].cpu()
    tensors = torch.utils.data.TensorDataset(
        task.images[:count].cpu() / 255, labels, torch.zeros_like(labels)
    )
    tensors.targets = labels.tolist()
    (experience,) = benchmark_from_datasets(train=[as_classification_dataset(tensors)]).train_stream
    replay = ReplayPlugin(
        mem_size=work["method.buffer_size"],
        batch_size_mem=work["method.replay_batch_size"],
        storage_policy=ReservoirSamplingBuffer(work["method.buffer_size"]),
    )
    is_mlp = work["model.name"] == "mlp"
    model = classifier(work).to(task.device) if is_mlp else _Augmenting(task)
    strategy = Naive(
        model=model,
        optimizer=sgd(model, work),
        criterion=torch.nn.CrossEntropyLoss(),
        train_mb_size=work["train.batch_size"],
        train_epochs=round(work["train.epochs"]),
        device=task.device,
        plugins=[replay],
        evaluator=EvaluationPlugin(loggers=[]),
    )

    def learn() -> tuple[int, float]:
        """It replays from the second call on, so in every call but the warm-up."""
        before = strategy.clock.train_iterations
        strategy.train(experience)
        return strategy.clock.train_iterations - before, strategy.loss.item()

    return learn
