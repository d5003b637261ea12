"""Remembering for the right reasons, RRR (Ebrahimi et al., 2021), over experience replay."""

import functools

import jax
import jax.numpy as jnp

from cljax.core import PyTree, State
from cljax.data.augment import to_float
from cljax.errors import UserError
from cljax.memory import Reservoir
from cljax.models.mlp import MLP
from cljax.models.network import Network, eval_forward, init_network
from cljax.models.taps import PerLayer, tap_layers
from cljax.objectives import masked_mean
from cljax.steps.features import in_batches
from cljax.steps.replay import replay_rule
from cljax.steps.setup import Setup
from cljax.steps.sharding import shard_rows
from cljax.steps.supervised import Forward, Supervised, mean_cross_entropy, supervised

_ROUNDING = 1e-4


def saliency(
    network: Network, params: PyTree, batch_stats: PyTree, images: jax.Array, labels: jax.Array
) -> jax.Array:
    """Grad-CAM [B, h, w] of uint8 images at the last convolution, each scaled to a peak of 1."""

    def scores(offsets: PerLayer) -> tuple[jax.Array, list[tuple[PyTree, jax.Array]]]:
        outputs, _, layers = tap_layers(
            lambda: eval_forward(network, params, batch_stats, to_float(images)), offsets
        )
        maps = [(path, output) for path, output in layers.items() if output.ndim == 4]
        return jnp.take_along_axis(outputs["class"], labels[:, None], axis=1).sum(), maps

    path, maps = scores({})[1][-1]
    slopes = jax.grad(lambda offset: scores({path: offset})[0])(jnp.zeros_like(maps))
    heat = jax.nn.relu((maps * slopes.mean(axis=(1, 2), keepdims=True)).sum(-1, jnp.float32))
    return heat / (heat.max(axis=(1, 2), keepdims=True) + 1e-3)


def rrr(
    setup: Setup,
    buffer_size: int = 200,
    replay_batch_size: int = 32,
    buffer_update: str = "task_end",
    saliency_weight: float = 1.0,
) -> Supervised:
    """ER's loss + λ·mean |a replayed image's saliency − the one at the end of its own task|."""
    setup.require_boundaries("RRR")
    if isinstance(setup.network.backbone, MLP):
        raise UserError(
            "RRR keeps Grad-CAM maps, and an MLP has no feature maps. Set model.name=convnet."
        )

    def blank_row() -> dict[str, jax.Array]:
        def of_one_image() -> jax.Array:
            variables = init_network(setup.network, jax.random.key(0), setup.image_shape)
            images = jnp.zeros((1, *setup.image_shape), jnp.uint8)
            return saliency(setup.network, *variables, images, jnp.zeros(1, jnp.int32))[0]

        return {"maps": jnp.zeros_like(jax.eval_shape(of_one_image)), "explained": jnp.bool(False)}

    def class_loss(state: State, forward: Forward) -> jax.Array:
        rows = shard_rows(forward.replayed)
        maps = saliency(
            setup.network, forward.params, forward.batch_stats, rows["images"], rows["labels"]
        )
        distances = jnp.abs(maps - rows["maps"])
        # A task starts with the maps unchanged, where the sign of rounding would set the gradient.
        distances = jnp.where(distances > _ROUNDING, distances, 0)
        drift = masked_mean(distances.mean(axis=(1, 2)), rows["explained"])
        return mean_cross_entropy(state, forward) + saliency_weight * drift

    def explain_new_rows(state: State) -> State:
        buffer, rows = state.memory["buffer"], state.memory["buffer"].rows
        explain = functools.partial(saliency, setup.network, state.params, state.batch_stats)
        fresh = in_batches(explain, rows["images"], rows["labels"])
        maps = jnp.where(rows["explained"][:, None, None], rows["maps"], fresh)
        rows = rows | {"maps": maps, "explained": buffer.filled}
        return state.with_memory(buffer=Reservoir(rows, buffer.offered))

    rule = replay_rule(setup, buffer_size, replay_batch_size, buffer_update, blank_row)
    return supervised(setup, rule.replace(class_loss=class_loss, end_task=explain_new_rows))
