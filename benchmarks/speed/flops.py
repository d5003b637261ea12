"""The FLOP that a piece of work needs, counting only matrix products and convolutions.

A multiply-add is 2 FLOP. Networks are lists of each layer's multiply-adds for one image.
"""

import itertools
import math
from collections.abc import Sequence

from benchmarks.speed.work import Work

TARC_PROJECTION = (64, 64, 64)
TURNS = 4


def dense(*widths: int) -> list[int]:
    return [inputs * outputs for inputs, outputs in itertools.pairwise(widths)]


def training(layers: Sequence[int], images: int) -> int:
    """Forward, and back to the weights and to the inputs, of which the first layer's need none."""
    return 2 * images * (3 * sum(layers) - layers[0])


def _mlp(work: Work, *head: int) -> list[int]:
    return dense(math.prod(work.image_shape), *work["model.hidden"], *head)


def _with_replay(work: Work) -> int:
    replayed = min(work["method.replay_batch_size"], work["method.buffer_size"])
    return work["train.batch_size"] + replayed


def er_step(work: Work) -> int:
    return training(_mlp(work, work.classes), _with_replay(work))


def tarc_run(work: Work) -> int:
    """ER + TARC with the MLP, scored on every task's test images at the start and after each."""
    views, tasks = 2 * _with_replay(work), work["scenario.num_tasks"]
    # Z Zᵀ, and its gradient, which by symmetry is one more product.
    supcon = 2 * 2 * views**2 * TARC_PROJECTION[-1]
    contrastive = training(_mlp(work, *TARC_PROJECTION), views) + supcon
    supervised = training(_mlp(work, work.classes + TURNS), _with_replay(work))
    scoring = 2 * sum(_mlp(work, work.classes)) * tasks * work.test_size
    first, second = work.tarc_steps
    return tasks * (first * contrastive + second * supervised) + (tasks + 1) * scoring


def resnet_step(work: Work) -> int:
    side, _, channels = work.image_shape
    width = work["model.width"]
    layers, inputs = [side**2 * 9 * channels * width], width
    for level in range(4):
        outputs, pixels = width * 2**level, (side // 2**level) ** 2
        layers += [pixels * 9 * inputs * outputs, *[pixels * 9 * outputs**2] * 3]
        layers += [pixels * inputs * outputs] if level else []  # the shortcut
        inputs = outputs
    return training([*layers, inputs * work.classes], work["train.batch_size"])


def owm_step(work: Work) -> int:
    """With the cheaper of a dense layer's two projections, (X P)ᵀ Δ."""
    side, _, inputs = work.image_shape
    kernel, images = work["model.kernel_size"], work["train.batch_size"]
    layers, projectors = [], 0
    for outputs in work["model.channels"]:
        side, patch = side + 3 - kernel, kernel**2 * inputs
        layers.append((side // 2 * 2) ** 2 * patch * outputs)  # pooling drops an odd row
        # For each patch at stride 2, P r and the rank-1 update; then P G.
        projectors += patch**2 * (2 * math.ceil(side / 2) ** 2 + outputs)
        side, inputs = side // 2, outputs
    widths = [side**2 * inputs, *work["model.hidden"]]
    projectors += sum(width**2 * (2 + images) for width in widths)
    return training([*layers, *dense(*widths, work.classes)], images) + 2 * projectors
