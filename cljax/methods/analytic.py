"""A ridge classifier on fixed features, solved in closed form after every task.

It ends as the classifier of joint training, in any order of tasks and with no stored image. The
idea is that of ACIL (Zhuang et al., 2022) and RanPAC (McDonnell et al., 2023).
"""

from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp

from cljax.config.benchmarks import MNIST, ONLINE, RIVAL_RATES
from cljax.config.declaring import Positive, Rates, Weight, between, declare
from cljax.core import Batch, Method, Metrics, Stage, State
from cljax.data.augment import to_float
from cljax.errors import UserError
from cljax.memory.class_statistics import ClassStatistics, PackedStatistics
from cljax.memory.held_out import HeldOut, content_priorities
from cljax.models.network import eval_forward
from cljax.objectives.contrastive import unit_rows
from cljax.steps.patch_features import GRID, PatchBank, by_region, sketch
from cljax.steps.setup import Setup

# Ridge outputs lie near 0 and 1, so these reach from hardly sure to certain.
_TEMPERATURES = (0.01, 1.0, 41)
# These bound the held-out rows, or memory and time would grow with the square of the classes.
_CLASSES_HELD, _CLASSES_SCORED = 400, 100
# Chosen on validation data.
_PRESETS = {
    (*MNIST, "cifar10_small"): {
        "train.batch_size": 250,
        "run.eval_batch_size": 250,
        "run.log_steps": 20,
        "method.filters": 128,
    },
    "sample": {"scenario.kind": "split", "method.filters": 64},
    ("cifar10", "svhn", "cifar100", "stl10", "tiny_imagenet"): {
        "train.batch_size": 500,
        "run.eval_batch_size": 250,
        "run.log_steps": 20,
        "method.filters": 320,
        "method.ridges": (0.003, 0.01, 0.03, 0.1),
    },
    ("cifar10", "cifar10_small", "cifar100", "stl10", "tiny_imagenet"): {"method.mirror": True},
    ("cifar10", "svhn"): {"method.held_out_per_class": 100},
    # The most that fits into 8 MB on CIFAR-10, and into 45 MB on CIFAR-100.
    (*ONLINE, "cifar100_b0"): {
        "train.batch_size": 500,
        "run.eval_batch_size": 250,
        "run.log_steps": 20,
        "method.mirror": True,
        "method.columns": 2,
    },
    "cifar10_online": {
        "method.filters": 400,
        "method.components": 300,
        "method.ridges": (0.001,),
        "method.held_out_per_class": 3,
    },
    ("cifar100_online", "cifar100_b0"): {
        "method.filters": 360,
        "method.ridges": (0.001,),
        "method.held_out_per_class": 1,
    },
    ("images", "imagenet100"): {
        "model.pretrained": "timm/resnet50.a1_in1k",
        "train.batch_size": 16,
        "run.eval_batch_size": 16,
    },
}


@declare(
    "Analytic",
    "a closed-form head on patch features or on a pretrained backbone",
    presets=_PRESETS,
    has_own_budget=True,
    rates=RIVAL_RATES,
    later_fields=("columns", "components"),
)
def analytic(
    setup: Setup,
    ridges: Rates = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0),
    held_out_per_class: Annotated[int, between(1, 1000)] = 25,
    filters: Annotated[int, between(1, 1024)] = 256,
    patch_size: Annotated[int, between(2, 16)] = 4,
    threshold: Weight = 0.5,
    whitening_floor: Positive = 0.1,
    mirror: bool = False,
    columns: Annotated[int, between(2, 3)] = 3,
    components: Annotated[int, between(0, 2048)] = 0,
) -> Method:
    """Uses a pretrained or a user's backbone, frozen, and else the first task's patch features.

    Args:
      setup: of its budget nothing is used; each task is read once.
      ridges: the candidates for λ, as multiples of the Gram matrix's mean diagonal.
      held_out_per_class: the feature vectors kept for choosing λ and the temperature. Beyond 400
        classes they share the room of 400, and the room of 100 is scored.
      filters: the number of patch filters. Each gives 2 features in each region.
      patch_size: a patch's side.
      threshold: what a filter's response must exceed.
      whitening_floor: added to the patches' variances before whitening.
      mirror: whether patch features are the same for an image and its mirror image.
      columns: of the 3×3 regions. With `mirror` the third tells little that the first does not.
      components: above 0, a region's 2·filters responses are projected on this many, fitted on the
        first task.
    """
    if columns < GRID and not mirror:
        raise UserError("method.columns=2 would ignore each image's right side. Set method.mirror.")
    if components > 2 * filters:
        raise UserError(f"method.components is at most twice method.filters, so {2 * filters}.")
    has_backbone = setup.is_pretrained or setup.has_own_network
    setup = setup.replace(network=setup.network.clone(frozen=("*",)))
    slots = min(held_out_per_class, max(held_out_per_class * _CLASSES_HELD // setup.num_classes, 1))

    def responses(state: State, images: jax.Array) -> jax.Array:
        return state.memory["patches"].features(to_float(images), threshold, mirror, columns)

    def features_of(state: State, images: jax.Array) -> jax.Array:
        if "projection" in state.memory:
            regions = by_region(responses(state, images), filters)
            projected = jnp.matmul(regions, state.memory["projection"], precision="highest")
            return projected.reshape(len(images), -1)
        if not has_backbone:
            return responses(state, images)
        outputs = eval_forward(setup.network, state.params, state.batch_stats, to_float(images), ())
        features = outputs["features"]  # the root evens out their heavy tails
        return unit_rows(jnp.sign(features) * jnp.sqrt(jnp.abs(features)))

    def init(key: jax.Array) -> State:
        if has_backbone:
            state = setup.new_state(key)
            state = state.replace(params={k: v for k, v in state.params.items() if k == "backbone"})
        else:
            bank = PatchBank.empty(filters, patch_size, setup.image_shape[2])
            state = setup.empty_state().with_memory(patches=bank)
            if components:
                state = state.with_memory(projection=jnp.zeros((2 * filters, components)))
        blank = jnp.zeros((1, *setup.image_shape), jnp.uint8)
        classes, size = setup.num_classes, jax.eval_shape(features_of, state, blank).shape[1]
        return state.with_memory(
            statistics=PackedStatistics.empty(classes, size),
            held_out=HeldOut.empty(classes, slots, size),
            weights=jnp.zeros((size, classes)),
            biases=jnp.zeros(classes),
            ridge=jnp.float32(ridges[0]),
            temperature=jnp.float32(1),
        )

    def observe(state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        bank = state.memory["patches"].observe(to_float(batch.images), batch.mask, key)
        return state.with_memory(patches=bank), {}

    def fit_filters(state: State, key: jax.Array) -> State:
        return state.with_memory(patches=state.memory["patches"].fit(whitening_floor))

    def add_sketch(state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        more = sketch(by_region(responses(state, batch.images), filters), batch.mask, components)
        return state.with_memory(projection=state.memory["projection"] + more), {}

    def fit_projection(state: State, key: jax.Array) -> State:
        return state.with_memory(projection=jnp.linalg.qr(state.memory["projection"])[0])

    def accumulate(state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        rows = features_of(state, batch.images), batch.labels, batch.mask
        return state.with_memory(
            statistics=state.memory["statistics"].add(*rows),
            held_out=state.memory["held_out"].add(*rows, content_priorities(batch.images)),
        ), {}

    def solve(state: State) -> State:
        statistics = state.memory["statistics"].unpacked()
        most = held_out_per_class * _CLASSES_SCORED
        ridge, temperature = choose_settings(statistics, state.memory["held_out"], ridges, most)
        weights, biases = statistics.solve(ridge)
        return state.with_memory(
            weights=weights, biases=biases, ridge=ridge, temperature=temperature
        )

    def predict(state: State, images: jax.Array) -> jax.Array:
        memory = state.memory
        scores = jnp.matmul(features_of(state, images), memory["weights"], precision="highest")
        return (scores + memory["biases"]) / memory["temperature"]

    fitting = [Stage("patches", 1, observe, end=fit_filters)]
    fitting += [Stage("projection", 1, add_sketch, end=fit_projection)] * (components > 0)
    statistics_stage = Stage("statistics", 1, accumulate)

    def stages(task: int) -> tuple[Stage, ...]:
        fits_filters = task == 0 and not has_backbone
        return (*fitting, statistics_stage) if fits_filters else (statistics_stage,)

    return Method(init=init, stages=stages, predict=predict, end_task=solve, setup=setup)


def choose_settings(
    statistics: ClassStatistics, held_out: HeldOut, ridges: Sequence[float], most: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the ridge and temperature with the best class-balanced likelihood on held-out rows.

    The candidates are fitted without those rows. As in Platt scaling, n rows can vouch for a
    confidence of (n + 1)/(n + 2) at most, so a few lucky ones do not make the model certain.
    """
    features, labels, mask = held_out.rows(statistics.counts, most)
    rest = statistics.add(features, labels, mask, sign=-1)
    present, classes = statistics.counts > 0, len(statistics.counts)
    row_weights = mask / jax.ops.segment_sum(1.0 * mask, labels, classes).clip(1)[labels]
    smoothing = 1 / (mask.sum() + 2)
    is_label = labels[:, None] == jnp.arange(classes)
    targets = jnp.where(is_label, 1 - smoothing, smoothing / (present.sum() - 1).clip(1)) * present
    temperatures = jnp.geomspace(*_TEMPERATURES)

    def losses_at(ridge: jax.Array) -> jax.Array:
        weights, biases = rest.solve(ridge)
        scores = jnp.matmul(features, weights, precision="highest") + biases

        def loss_at(temperature: jax.Array) -> jax.Array:
            log_probabilities = jax.nn.log_softmax(jnp.where(present, scores / temperature, -1e9))
            return -row_weights @ (targets * log_probabilities).sum(axis=1)

        return jax.lax.map(loss_at, temperatures)

    candidates = jnp.array(ridges, jnp.float32)
    # A ridge too small for float32 gives NaN, and loses.
    losses = jnp.nan_to_num(jax.lax.map(losses_at, candidates), nan=jnp.inf)
    best = jnp.array(jnp.unravel_index(losses.argmin(), losses.shape))
    can_choose = mask.any() & (present.sum() > 1)
    row, column = jnp.where(can_choose, best, jnp.array(losses.shape) // 2)
    return candidates[row], temperatures[column]
