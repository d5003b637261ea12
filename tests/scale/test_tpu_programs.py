"""Lowers the papers' steps for a TPU pod with `jax.export`, which needs no TPU and no libtpu."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding, PartitionSpec
from support import tiny_config

from cljax.backends.sharding import DATA_AXIS
from cljax.experiment.preparing import prepare
from cljax.training.feed import Feeder
from cljax.training.schedule import Schedule
from cljax.training.stepper import Stepper

CHIPS = 64
POD = AbstractMesh((CHIPS,), (DATA_AXIS,), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
REPLICATED = NamedSharding(POD, PartitionSpec())


def lowered_for_the_pod(function, *inputs):
    with jax.sharding.use_abstract_mesh(POD):
        jitted = jax.jit(function, out_shardings=REPLICATED)
        return jax.export.export(jitted, platforms=["tpu"])(*inputs)


def on_the_pod(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=REPLICATED), tree)


def unfit_for_a_tpu(module):
    """The module's calls to libraries, its transfers to the host, and its 64-bit floats."""
    calls = re.findall(r"stablehlo\.custom_call @([\w.]+)", module)
    transfers = re.findall(r"stablehlo\.(send|recv|infeed|outfeed)\b", module)
    return {*calls, *transfers, *re.findall(r"f64>", module)}


@pytest.mark.parametrize(
    "method, fields, stage_names",
    [
        ("er+tarc", {"model.name": "resnet18", "model.width": 2}, ["contrastive", "supervised"]),
        ("owm+s2c2il", {"method.weight_epochs": 1}, ["pretext", "owm", "projectors"]),
    ],
)
def test_the_papers_steps_lower_for_a_pod(digits, method, fields, stage_names):
    fields = fields | {"train.batch_size": 2 * CHIPS, "run.resident_mb": 0}
    experiment = prepare(tiny_config(method, digits, fields))
    tasks, stages = experiment.tasks, experiment.programs.method.stages(1)
    assert [stage.name for stage in stages] == stage_names
    state = on_the_pod(experiment.programs.abstract_state())
    seed, index = on_the_pod((np.uint32(0), np.int32(0)))
    feeder = Feeder(tasks, POD, 2 * CHIPS, 4, resident_mb=0)
    for stage in stages:
        window = feeder.abstract_window(Schedule(tasks[1], 1, stage, 0, 2 * CHIPS))
        exported = lowered_for_the_pod(Stepper(stage).many, state, window, seed, index, index)
        module = exported.mlir_module()
        assert exported.nr_devices == CHIPS and f'[{{"{DATA_AXIS}"}}' in module
        assert "stablehlo.convolution" in module  # a CPU would take matrix products
        assert not unfit_for_a_tpu(module)


def test_the_check_sees_what_a_tpu_lacks():
    square = on_the_pod(np.eye(3, dtype=np.float32))
    assert unfit_for_a_tpu(lowered_for_the_pod(jnp.linalg.qr, square).mlir_module())
    with pytest.raises(NotImplementedError, match="eig"):
        lowered_for_the_pod(jnp.linalg.eigvals, square)
    with pytest.raises(ValueError, match="require devices"):  # so no callback can be lowered
        lowered_for_the_pod(lambda x: jax.pure_callback(np.sin, x, x), square)
