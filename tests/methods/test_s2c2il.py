import json

import jax
import numpy as np
import pytest
import scipy.special
from support import leaves, make_batch, tiny_config

import cljax
from cljax.config import resolve
from cljax.data.tasks import DataSpec
from cljax.experiment.methods import build_method
from cljax.objectives import multi_head_loss, norm_penalty, squared_penalty, stochastic_labels

SHAPE, KEY = (8, 8, 3), jax.random.key(0)


def build(**fields):
    overrides = {"model.channels": (4, 4), "model.hidden": (8,), "model.dropout": 0.0}
    overrides |= {f"method.{name}": value for name, value in fields.items()}
    return build_method(
        resolve(cljax.load_config("s2c2il", overrides)), DataSpec(SHAPE, tuple("abc"))
    )


def test_multi_head_loss_sums_the_heads():
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(5, 3, 4)), random.integers(0, 4, (5, 3))
    log_p = scipy.special.log_softmax(logits, -1)
    expected = -sum(log_p[i, m, labels[i, m]] for i in range(4) for m in range(3)) / 4
    assert multi_head_loss(logits, labels, np.arange(5) < 4) == pytest.approx(expected, rel=1e-5)


def test_random_labels_are_uniform_independent_and_tied_to_the_image():
    ids = np.arange(8000)
    labels = np.array(stochastic_labels(KEY, ids, 3, 2))
    np.testing.assert_allclose(np.bincount(labels @ [4, 2, 1]), 1000, atol=120)
    np.testing.assert_array_equal(stochastic_labels(KEY, ids[::-7], 3, 2), labels[::-7])
    other = stochastic_labels(jax.random.key(1), ids, 3, 2)
    assert (other == labels).mean() == pytest.approx(0.5, abs=0.02)


def test_labels_are_fixed_within_a_task_and_drawn_anew_for_the_next():
    method, batch = build(), make_batch(0, SHAPE, real=6)
    stage = method.stages(0)[0]
    step, state = jax.jit(stage.step), stage.begin(jax.jit(method.init)(KEY), KEY)
    loss = float(step(state, batch, KEY)[1]["loss"])
    later = batch.replace(
        images=batch.images[::-1], ids=batch.ids[::-1], labels=0 * batch.labels, epoch=np.int32(3)
    )
    assert step(state, later, jax.random.key(9))[1]["loss"] == pytest.approx(loss, rel=1e-6)
    next_task = stage.begin(state, jax.random.key(1))
    assert step(next_task, batch, KEY)[1]["loss"] != pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize(
    "fields, own_layers",
    [
        ({}, 7),
        ({"weight_sharing": False, "pretext_heads": 1, "penalty": "paper"}, 2),
        ({"pretext": "rotation"}, 3),
        ({"pretext": "colourisation"}, 3),
    ],
)
def test_only_the_shared_blocks_reach_the_classifier(fields, own_layers):
    method, batch = build(**fields), make_batch(0, SHAPE, real=6)
    stage = method.stages(0)[0]
    step, before = jax.jit(stage.step), jax.jit(method.init)(KEY)
    after, metrics = step(before, batch, KEY)
    old, new = leaves(before.params), leaves(after.params)
    moved = {path for path in old if (old[path] != new[path]).any()}
    assert moved == {f"['backbone']['block{i}']['conv']['kernel']" for i in (0, 1)}
    assert len(after.memory["pretext"]) == own_layers
    for projector in after.memory["projectors"].values():
        np.testing.assert_array_equal(projector.root, np.eye(len(projector.root)))
    blind = after.with_memory(pretext=jax.tree.map(lambda x: np.nan * x, after.memory["pretext"]))
    assert np.isfinite(jax.jit(method.predict)(blind, batch.images)).all()

    distance = np.sqrt(sum(((old[path] - new[path]) ** 2).sum() for path in moved))
    size = np.sqrt(sum((old[path] ** 2).sum() for path in moved))
    assert stage.diagnostics(after)["shared_movement"] == pytest.approx(distance / size, rel=1e-3)
    assert metrics["penalty"] == 0
    assert step(after.replace(task=np.int32(1)), batch, KEY)[1]["penalty"] > 0


def test_penalties_equal_their_formulas():
    shared, previous = (
        {"a": np.array([3.0, 5]), "b": np.ones(1)},
        {"a": np.array([0.0, 1]), "b": -np.ones(1)},
    )
    heads = {"h": np.array([6.0, 8])}
    assert norm_penalty(shared, previous, heads, 10, 18) == pytest.approx(5 * (5 + 2) + 9 * 10)
    assert squared_penalty(shared, previous, 10, 18) == pytest.approx(5 * (25 + 4) + 9 * (34 + 1))


def test_penalty_gradients_are_finite_where_nothing_has_moved():
    weights, zeros = {"a": np.array([1.0, -2])}, {"h": np.zeros(2)}
    gradients = jax.grad(norm_penalty, (0, 2))(weights, weights, zeros, 10, 18)
    np.testing.assert_array_equal(jax.tree.leaves(gradients), np.zeros((2, 2)))
    gradient = jax.grad(squared_penalty)(weights, weights, 10, 18)
    np.testing.assert_allclose(gradient["a"], [18, -36])


def test_the_pretext_can_be_switched_off():
    assert [stage.name for stage in build().stages(0)] == ["pretext", "owm"]
    assert [stage.name for stage in build(pretext="none").stages(0)] == ["owm"]


@pytest.mark.parametrize(
    "overrides, cause",
    [
        ({"method.pretext": "colourisation"}, "needs colour"),
        ({"model.name": "mlp"}, "no feature maps"),
        ({"model.name": "mlp", "method.smoothing": False}, "convolution blocks"),
    ],
)
def test_senseless_variants_are_refused(overrides, cause, digits, tmp_path):
    with pytest.raises(cljax.UserError, match=cause):
        cljax.train(tiny_config("s2c2il", digits, overrides), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_diagnostics_reach_the_metrics(digits, tmp_path):
    cljax.train(tiny_config("s2c2il", digits), tmp_path)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    capacities = [row["capacity/backbone.dense0"] for row in rows if row["stage"] == "owm"]
    assert capacities == sorted(capacities, reverse=True) and 0 < capacities[-1] < capacities[0] < 1
    assert {row["task"] for row in rows if row.get("shared_movement", 0) > 0} == {1, 2}
