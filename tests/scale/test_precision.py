"""With `model.dtype=bfloat16` the networks compute in it, and nothing else does."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ALL_METHODS, tiny_config

from cljax.core import Batch
from cljax.data.tasks import DataSpec
from cljax.experiment.methods import build_method

_RANDOM = np.random.default_rng(0)
BATCH = Batch(
    images=_RANDOM.integers(256, size=(8, 14, 14, 1), dtype=np.uint8),
    labels=np.arange(8, dtype=np.int32) % 4,
    mask=np.ones(8, bool),
    ids=np.arange(8, dtype=np.int32),
    epoch=np.int32(0),
    progress=np.float32(0),
)


def one_step_of_each_stage(name, dtype):
    config = tiny_config(name, "unused", {"model.dtype": dtype})
    method = build_method(config, DataSpec((14, 14, 1), ("a", "b", "c", "d")))

    def learn():
        key, metrics = jax.random.key(0), {}
        state = method.init(key)
        for stage in method.stages(0):
            state, metrics[stage.name] = stage.step(state, BATCH, key)
        state = method.end_task(state)
        return state, metrics, method.predict(state, BATCH.images)

    return jax.jit(learn)


# The wrappers hold their bases' steps, so they cover those too.
@pytest.mark.parametrize("name", [name for name in ALL_METHODS if "+" in name])
def test_state_losses_and_logits_stay_float32(name):
    program = one_step_of_each_stage(name, "bfloat16").trace().jaxpr
    floats = {x.dtype for x in program.out_avals if jnp.issubdtype(x.dtype, jnp.floating)}
    assert floats == {np.dtype("float32")}
    text = str(program)
    assert re.search(r":bf16\[[\d,]+\] = dot_general", text)
    assert not re.search(r":bf16\[[\d,]*\] = (exp|log|qr|triangular_solve)\b", text)


def test_bfloat16_is_close_to_float32_but_not_the_same():
    exact, rounded = (one_step_of_each_stage("si", dtype)()[2] for dtype in ("float32", "bfloat16"))
    # A ReLU that rounding switches on moves the step's result by more than rounding itself.
    assert 0 < np.abs(rounded - exact).mean() < 0.05 * np.abs(exact).max()
