"""Every method learns with a user's module, and trains a ResNet in bfloat16."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import ALL_METHODS

import cljax
from cljax.config.catalog import METHODS
from cljax.io.plugins import import_object
from cljax.methods import Rule, er, sgd, supervised
from cljax.models.mlp import MLP
from cljax.models.resnet import ResNet
from cljax.testing import check_method, digit_tasks

FIELDS = {
    "buffer_size": 40,
    "replay_batch_size": 16,
    "candidates": 60,
    "gamma": 0.4,
    "least_area": 0.7,
    "pretext_epochs": 1,
    "ewc_lambda": 300.0,
    "si_c": 3.0,
    "si_xi": 0.01,
    "logit_weight": 0.3,
}
# A penalty cannot tell apart classes that it never saw together.
FOR_DOMAINS = ("ewc", "oewc", "si", "oewc+tarc", "si+tarc")
PASSES = {"adam": {"learning_rate": 0.003}, "sgd": {}}


def builder(name):
    def build(built):
        for part in name.split("+"):
            entry = METHODS[part]
            fields = {key: value for key, value in FIELDS.items() if key in entry.fields}
            built = import_object(entry.target)(built, **fields)
        return built

    return build


@pytest.mark.parametrize("name", ALL_METHODS)
def test_it_learns_and_beats_sgd_with_a_users_module(name):
    tasks = digit_tasks("domains" if name in FOR_DOMAINS else "classes")
    options = PASSES[METHODS[name.split("+")[0]].optimizer]
    check_method(builder(name), tasks, beats_sgd=name != "sgd", **options)


@pytest.mark.parametrize("name", ALL_METHODS)
def test_it_trains_a_resnet_in_bfloat16(name):
    network = ResNet(depths=(1,), width=8, imagenet_stem=True)
    options = {"epochs": 8, "batch_size": 16, "learning_rate": 0.05, "dtype": "bfloat16"}
    options |= PASSES[METHODS[name.split("+")[0]].optimizer]
    run = cljax.fit(builder(name), digit_tasks()[:1], network, **options)
    assert run.results["final_accuracy"] > 65
    floats = {x.dtype for x in jax.tree.leaves(run.state) if jnp.issubdtype(x.dtype, jnp.floating)}
    assert floats == {np.dtype("float32")}


def ignoring_the_mask(setup):
    def count(state, forward, gradients, key):
        return state.with_memory(total=state.memory["total"] + forward.batch.labels.sum())

    return supervised(setup, Rule(lambda params: {"total": jnp.int32(0)}, after_step=count))


def drawing_from_numpy(setup):
    strength = np.random.default_rng().uniform(0, 1e-6)
    return supervised(setup, Rule(penalty=lambda state, params: strength * optax.tree.sum(params)))


@pytest.mark.parametrize(
    ("method", "options", "fault"),
    [
        (er, {"optimizer": optax.adam(1e-7)}, "does not learn"),
        (sgd, {"beats_sgd": True}, "and plain SGD at"),
        (ignoring_the_mask, {}, r"masked rows change \['memory.total'\]"),
        (drawing_from_numpy, {}, "differs each time"),
    ],
)
def test_each_check_can_fail(method, options, fault):
    with pytest.raises(AssertionError, match=fault):
        check_method(method, **{"network": MLP((16,)), "beats_sgd": False} | options)
