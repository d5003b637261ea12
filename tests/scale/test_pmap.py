"""The step functions inside a user's own `jax.pmap` loop."""

import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
from saves import assert_equal_up_to_rounding, comparable_config
from support import leaves

from cljax.core import Batch
from cljax.data.tasks import DataSpec
from cljax.experiment.methods import build_method

DEVICES, ROWS = 2, 4


def build(name):
    spec = DataSpec((14, 14, 1), ("a", "b", "c", "d"))
    return build_method(comparable_config(name, "unused", {}), spec)


def batches():
    """One batch for each device."""
    random, shape = np.random.default_rng(0), (DEVICES, ROWS)
    return Batch(
        images=random.integers(256, size=(*shape, 14, 14, 1), dtype=np.uint8),
        labels=random.integers(4, size=shape, dtype=np.int32),
        mask=np.ones(shape, bool),
        ids=np.arange(DEVICES * ROWS, dtype=np.int32).reshape(shape),
        epoch=np.zeros(DEVICES, np.int32),
        progress=np.zeros(DEVICES, np.float32),
    )


def one_run_for_each_device(name):
    method = build(name)

    def learn(seed, batch):
        key = jax.random.key(seed)
        state = method.init(key)
        for stage in method.stages(0):
            state, _ = stage.step(state, batch, key)
        return state

    # The axis has the name of cljax's own, which must not make a step split its rows again.
    mapped = leaves(jax.pmap(learn, axis_name="data")(np.arange(DEVICES), batches()))
    alone = jax.jit(learn)(1, jax.tree.map(lambda x: x[1], batches()))
    return {path: array[1] for path, array in mapped.items()}, leaves(alone)


def one_run_over_all_devices():
    method, key = build("sgd"), jax.random.key(0)
    (stage,), state = method.stages(0), jax.jit(method.init)(key)

    def averaged_step(state, batch):
        state, _ = stage.step(state, batch, key)
        return state.replace(params=jax.lax.pmean(state.params, "devices"))

    mapped = jax.pmap(averaged_step, "devices", in_axes=(None, 0))(state, batches())
    whole = jax.tree.map(lambda x: jnp.concatenate(x) if x.ndim > 1 else x[0], batches())
    alone, _ = jax.jit(stage.step)(state, whole, key)
    return {path: array[0] for path, array in leaves(mapped).items()}, leaves(alone)


@pytest.fixture(scope="module")
def worker():
    with processes.worker(DEVICES) as worker:
        yield worker


@pytest.mark.parametrize("name", ["er+tarc", "owm+s2c2il"])
def test_each_device_trains_its_own_seed(worker, name):
    assert_equal_up_to_rounding(*worker.submit(one_run_for_each_device, name).result())


def test_averaged_sgd_steps_equal_one_step_on_the_whole_batch(worker):
    assert_equal_up_to_rounding(*worker.submit(one_run_over_all_devices).result())
