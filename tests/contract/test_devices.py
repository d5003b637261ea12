"""The number of devices changes nothing but rounding, and they exchange no more than they must."""

import functools

import jax
import numpy as np
import processes
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from saves import assert_equal_up_to_rounding, comparable_config
from support import EACH_METHOD, leaves, tiny_config

from cljax.experiment.preparing import prepare
from cljax.objectives import supcon_loss
from cljax.training.devices import make_mesh, replicated
from cljax.training.hlo import collectives
from cljax.training.loop import Loop, Position

# Sizes that no other axis has, so that an exchanged array gives itself away by its shape.
BUFFER_ROWS, TASK_ROWS = 23, 54

VARIANTS = {name: (name, {}) for name in EACH_METHOD} | {
    "uneven batch": ("er", {"train.batch_size": 6, "method.replay_batch_size": 3}),
    "BatchNorm in groups": (
        "er",
        {
            "model.name": "resnet18",
            "model.width": 2,
            "model.norm_groups": 4,
            "train.learning_rate": 1e-3,
        },
    ),
    "uneven batch, streamed": ("sgd", {"train.batch_size": 6, "run.resident_mb": 0}),
}


def train(variant, source, devices):
    """Returns the state after a few steps of each stage, the metrics, and the exchanges."""
    method, overrides = VARIANTS[variant]
    overrides = {"train.max_steps": 3, "run.devices": devices} | overrides
    if "buffer_size" in tiny_config(method, source).method:
        overrides["method.buffer_size"] = BUFFER_ROWS
    experiment = prepare(comparable_config(method, source, overrides))
    programs, tasks = experiment.programs, experiment.training_tasks
    assert programs.mesh.size == devices
    assert len(experiment.tasks[0].train) == TASK_ROWS
    loop, losses, stages = Loop(programs, experiment.options, tasks, programs.init()), [], set()
    for index, task in enumerate(tasks):
        for chunk in loop.learn(task, Position(index)):
            losses.extend(chunk.metrics.get("loss", ()))
            stages.add(chunk.stage_name)
    outcome = leaves(loop.state) | {
        "losses": np.array(losses),
        "logits": programs.logits(loop.state, experiment.tasks[0].test, 10),
    }
    return outcome, {name: collectives(programs.compiled[name]) for name in stages}


@pytest.fixture(scope="module")
def four_devices():
    with processes.worker(devices=4) as worker:
        yield lambda *call: worker.submit(*call).result(processes.PATIENCE_SECONDS)


@pytest.fixture(scope="module")
def trained(four_devices, digits):
    return functools.cache(lambda variant, devices: four_devices(train, variant, digits, devices))


@pytest.mark.parametrize("variant", VARIANTS)
def test_four_devices_equal_one_and_exchange_no_stored_images(trained, variant):
    (expected, alone), (actual, exchanges) = trained(variant, 1), trained(variant, 4)
    assert_equal_up_to_rounding(actual, expected)
    assert not any(alone.values())
    for stage, found in exchanges.items():
        assert found, f"every device computes all of {stage}"
        for exchange in found:
            for shape in exchange.shapes:
                assert not {BUFFER_ROWS, TASK_ROWS} & set(shape), (stage, exchange)
                assert shape[-3:] != (14, 14, 1) or len(shape) != 5, "a streamed window"


def gather_a_split_buffer():
    mesh = make_mesh()
    split = NamedSharding(mesh, PartitionSpec("data"))
    buffer = jax.ShapeDtypeStruct((40, 7), np.int32, sharding=split)
    return collectives(jax.jit(abs, out_shardings=replicated(mesh)).lower(buffer).compile())


def test_an_all_gather_would_be_seen(four_devices):
    (found,) = four_devices(gather_a_split_buffer)
    assert (found.kind, found.shapes, found.nbytes) == ("all-gather", ((40, 7),), 40 * 7 * 4)


def exchanges_of_supcon(images, width):
    mesh = make_mesh()
    split = NamedSharding(mesh, PartitionSpec("data"))
    view = jax.ShapeDtypeStruct((images, width), np.float32, sharding=split)
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.value_and_grad(supcon_loss, (0, 1)))
        return collectives(gradient.lower(view, view).compile())


def test_supcon_exchanges_embeddings_and_never_their_pairs(four_devices):
    found = four_devices(exchanges_of_supcon, 64, 3)
    assert max(np.prod(shape) for each in found for shape in each.shapes) == 2 * 64 * 3
