"""ER + TARC with the MLP as a plain PyTorch loop, which augments whole batches on the device."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed.flops import TARC_PROJECTION, TURNS
from benchmarks.speed.peers.common import Learn, Reservoir, Task, descend, mlp, sgd

_CROP_ATTEMPTS = 10


def random_view(images: Tensor) -> Tensor:
    """A random resized crop (area 0.08 to 1, aspect 3/4 to 4/3) and a flip, for each image."""
    count = len(images)
    areas = images.new_empty(count, _CROP_ATTEMPTS).uniform_(0.08, 1)
    aspects = torch.empty_like(areas).uniform_(-math.log(4 / 3), math.log(4 / 3)).exp_()
    attempts = torch.stack([areas * aspects, areas / aspects], dim=-1).sqrt_()
    first_fit = (attempts <= 1).all(dim=-1).byte().argmax(dim=1)
    sizes = attempts.take_along_dim(first_fit[:, None, None], dim=1)[:, 0].clamp_(max=1)
    centres = torch.empty_like(sizes).uniform_(-1, 1) * (1 - sizes)
    sizes[:, 0] *= 2 * torch.randint_like(sizes[:, 0], 2) - 1
    transforms = torch.cat([torch.diag_embed(sizes), centres[..., None]], dim=-1)
    grid = functional.affine_grid(transforms, images.shape, align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def supcon(embeddings: Tensor, labels: Tensor, classes: int, temperature: float) -> Tensor:
    """Sums the positives by class, which keeps them out of the matrix of similarities."""
    z = functional.normalize(embeddings)
    similarities = ((z / temperature) @ z.T).fill_diagonal_(-1e9)
    members = functional.one_hot(labels, classes).float()
    positives, counts = members @ (members.T @ z) - z, members @ members.sum(dim=0) - 1
    attraction = (z * positives).sum(dim=1) / (temperature * counts)
    return (similarities.logsumexp(dim=1) - attraction).mean()


def tarc(task: Task) -> Learn:
    work, buffer = task.work, Reservoir(task)
    features, (first, second, third) = work["model.hidden"][-1], TARC_PROJECTION
    backbone, heads = mlp(work), nn.Linear(features, work.classes + TURNS)
    projection = nn.Sequential(
        nn.Linear(features, first),
        nn.Linear(first, second, bias=False),
        nn.BatchNorm1d(second),
        nn.ReLU(inplace=True),
        nn.Linear(second, third),
    )
    embed = nn.Sequential(backbone, projection).to(task.device)
    classify = nn.Sequential(backbone, heads).to(task.device)
    adam = torch.optim.Adam(
        embed.parameters(), work["method.contrastive_learning_rate"], fused=True
    )
    plain = sgd(classify, work)
    pixels = torch.arange(task.images[0].numel(), device=task.device).view(task.images[0].shape)
    turned_pixels = torch.stack([pixels.rot90(turn, (1, 2)).flatten() for turn in range(TURNS)])

    def contrastive_step(images: Tensor, labels: Tensor) -> None:
        views = random_view(images.float().div_(255).repeat(2, 1, 1, 1))
        # BatchNorm sees each view on its own.
        z = torch.cat([projection(half) for half in backbone(views).chunk(2)])
        descend(adam, supcon(z, labels.repeat(2), work.classes, work["method.temperature"]))

    def supervised_step(images: Tensor, labels: Tensor) -> Tensor:
        turns = torch.randint_like(labels, TURNS)
        turned = images.flatten(1).gather(1, turned_pixels.index_select(0, turns))
        logits = classify(turned.float().div_(255)).split([work.classes, TURNS], dim=1)
        class_loss, turn_loss = map(functional.cross_entropy, logits, (labels, turns))
        loss = work["method.alpha"] * class_loss + work["method.beta"] * turn_loss
        descend(plain, loss)
        return loss

    @torch.inference_mode()
    def score() -> float:
        batches = task.test_images.split(work["run.eval_batch_size"])
        logits = torch.cat([classify(images.float().div_(255)) for images in batches])
        return (logits[:, : work.classes].argmax(dim=1) == task.test_labels).float().mean().item()

    def learn() -> tuple[int, float]:
        contrastive, supervised = work.tarc_steps
        for batch in task.batches(contrastive):
            contrastive_step(*buffer.with_replay(*batch))
        for batch in task.batches(supervised):
            loss = supervised_step(*buffer.with_replay(*batch))
            buffer.add(*batch)
        for _ in range(work["scenario.num_tasks"]):  # a row of the accuracy matrix
            score()
        return contrastive + supervised, loss.item()

    return learn
