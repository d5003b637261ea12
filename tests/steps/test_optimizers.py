"""The optimiser is a value, from Python and from the config. Frozen weights get none."""

import functools
import math
import signal

import chex
import jax
import numpy as np
import optax
import pytest
from by_hand import FIRST, SECOND, SETUP, Walk, flat, gradient, plain_loss
from saves import final_state, saved_arrays, signal_after_save
from support import leaves, tiny_config

import cljax
from cljax import UserError
from cljax.core import Method, Stage, State
from cljax.errors import Interrupted
from cljax.experiment import preparing
from cljax.experiment.methods import build_optimizer
from cljax.learner.network import Network
from cljax.methods import oewc, owm, sgd, si, tarc, with_weight_average
from cljax.models.mlp import MLP
from cljax.steps.optimizer import Optimizer
from cljax.testing import digit_tasks
from cljax.training.loop import Loop, Position


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw"])
def test_the_configs_optimiser_equals_a_numpy_loop(name):
    fields = {"train.optimizer": name, "train.weight_decay": 0.1, "train.learning_rate": 0.05}
    config = tiny_config("sgd", "unused", fields | {"train.momentum": 0.9 * (name == "sgd")})
    walk = Walk(sgd(SETUP.replace(optimizer=build_optimizer(config.train))))
    first = second = 0
    for step, batch in enumerate([FIRST, SECOND, FIRST], start=1):
        weights, slopes = flat(walk.state.params), gradient(plain_loss(batch), walk.state.params)
        slopes += 0.1 * weights * (name != "adamw")
        first = 0.9 * first + slopes * (1 if name == "sgd" else 0.1)
        second = 0.999 * second + 0.001 * slopes**2
        adam = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
        direction = {"sgd": first, "adam": adam, "adamw": adam + 0.1 * weights}[name]
        np.testing.assert_allclose(
            flat(walk.step(batch).params), weights - 0.05 * direction, atol=1e-4
        )


def cosine(epochs):
    rise = [1 / 4, 2 / 4, 3 / 4, 1]
    return rise + [
        (1 + math.cos(math.pi * i / (4 * epochs - 4))) / 2 for i in range(4 * epochs - 4)
    ]


@pytest.mark.parametrize(
    ("fields", "first", "second"),
    [
        ({"train.schedule": "cosine", "train.warmup_epochs": 1}, cosine(3), cosine(2)),
        (
            {"train.schedule": "steps", "train.milestones": (1, 2)},
            [1] * 4 + [0.1] * 4 + [0.01] * 4,
            [1] * 4 + [0.1] * 4,
        ),
    ],
)
def test_a_schedule_restarts_with_each_task_and_the_first_may_be_longer(
    fields, first, second, tmp_path
):
    def constant_gradient(setup):
        optimizer = setup.optimizer_for("own")

        def step(state, batch, key):
            ones = optax.tree.ones_like(state.params)
            updates, state = optimizer.updates(state, batch, state.params, ones)
            return state, {"rate": -jax.tree.leaves(updates)[0].mean()}

        stages = setup.each_task(Stage("own", setup.epochs, step))
        return Method(init=setup.new_state, stages=stages, predict=setup.predict)

    arrays = {"x": np.zeros((64, 4, 4), np.uint8), "y": np.arange(64) % 4}
    np.savez(
        tmp_path / "a.npz", **{f"{k}_{p}": v for k, v in arrays.items() for p in ("train", "test")}
    )
    fields = fields | {"train.first_epochs": 3, "train.learning_rate": 1.0}
    config = tiny_config("sgd", tmp_path / "a.npz", fields).unlock()
    config.method.name = cljax.make_config(constant_gradient).method.name
    experiment = preparing.prepare(cljax.config.resolve(config))
    programs, tasks = experiment.programs, experiment.tasks
    loop = Loop(programs, experiment.options, tasks, programs.init())
    for index, expected in enumerate([first, second]):
        rates = [chunk.metrics["rate"] for chunk in loop.learn(tasks[index], Position(index))]
        np.testing.assert_allclose(np.concatenate(rates), expected, atol=1e-5)


def test_a_first_budget_that_a_method_would_ignore_is_refused():
    def fixed(setup):
        return sgd(setup).replace(stages=lambda task: sgd(setup).stages(1))

    with pytest.raises(UserError, match="no use for first_epochs"):
        cljax.fit(fixed, digit_tasks(), first_epochs=3)


def test_si_integrates_the_gradient_along_any_optimisers_path():
    walk, expected = Walk(si(SETUP.replace(optimizer=optax.adam(0.05)))), 0
    for batch in (FIRST, SECOND):
        before = walk.state.params
        moved = flat(walk.step(batch).params) - flat(before)
        expected -= gradient(plain_loss(batch), before).clip(-1, 1) * moved
    np.testing.assert_allclose(flat(walk.state.memory["path_integral"]), expected, atol=1e-5)


def test_owm_protects_old_inputs_from_adam_and_decay():
    setup = SETUP.replace(optimizer=optax.adamw(0.1, weight_decay=0.5))
    walk = Walk(owm(setup, dense_alpha=(1e-6,), dense_alpha_decay=(1.0,)))
    old = np.append((FIRST.images[FIRST.mask].mean(axis=0).ravel() / 255 - 0.5) / 0.25, 1)

    def layer(state):
        return np.vstack([state.params["backbone"]["dense0"][key] for key in ("kernel", "bias")])

    change = -layer(walk.step(FIRST)) + layer(walk.step(SECOND))
    assert np.abs(old @ change).max() < 1e-3 < 0.01 < np.abs(change).max()


def test_no_copy_is_kept_of_frozen_weights():
    setup = SETUP.replace(epochs=2, optimizer=optax.adamw(0.1)).freeze("*", "!heads_*")
    walk = Walk(with_weight_average(tarc(oewc(setup), gamma=0.5)))
    before, after = walk.state, walk.learn(FIRST)
    chex.assert_trees_all_equal(after.params["backbone"], before.params["backbone"])
    assert (flat(after.params["heads_class"]) != flat(before.params["heads_class"])).any()
    kept = leaves((after.optimizers, after.memory))
    assert any("heads_class" in name for name in kept)
    assert not any("backbone" in name for name in kept)


def test_a_step_of_ones_own_cannot_move_frozen_weights():
    def shrinking(setup):
        def step(state, batch, key):
            return state.replace(params=optax.tree.scale(0, state.params)), {}

        return sgd(setup.freeze("backbone")).replace(stages=lambda task: [Stage("own", 1, step)])

    params = cljax.fit(shrinking, digit_tasks()[:1], MLP((4,))).state.params
    assert flat(params["backbone"]).any()
    assert not flat(params["heads_class"]).any()


def test_frozen_weights_are_written_once_and_read_only_for_a_new_state(
    digits, tmp_path, monkeypatch
):
    cljax.train(tiny_config("sgd", digits), tmp_path / "start")
    fields = {"model.frozen": "backbone.dense0", "model.init_from": str(tmp_path / "start")}
    config = tiny_config("sgd", digits, fields | {"run.keep_tasks": True})
    built, build = [], preparing.build_method

    @functools.wraps(build)
    def counted(config, spec, weights=None):
        built.append((config.model.frozen, weights is not None))
        return build(config, spec, weights)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(preparing, "build_method", counted)
        signal_after_save(1, signal.SIGTERM, patch.setattr)
        cljax.train(config, tmp_path / "run")
    plain, with_weights = ((("backbone.dense0",), has) for has in (False, True))
    assert built.count(plain) == 1 and with_weights in built

    def files(folder):
        return {path.name: path.stat().st_mtime_ns for path in folder.rglob("*")}

    written = files(tmp_path / "run" / "checkpoints" / "frozen")
    built.clear()
    monkeypatch.setattr(preparing, "build_method", counted)
    cljax.train(config, tmp_path / "run")
    assert built == [plain]
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert files(moved / "checkpoints" / "frozen") == written != {}
    assert {name.split(".")[2] for name in saved_arrays(moved) if "backbone" in name} == {"dense1"}
    start, end = final_state(tmp_path / "start"), final_state(moved)
    chex.assert_trees_all_equal(*(state.params["backbone"]["dense0"] for state in (start, end)))
    programs = Network.of(cljax.load(moved).store.version()).programs
    kept = preparing.load_state(moved / "tasks" / "2", programs.abstract_state)[0]
    chex.assert_trees_all_equal(kept, end)


def test_a_first_schedule_needs_no_later_one():
    optimizer = Optimizer("sgd", optax.sgd(1.0), first_schedule=lambda batch: 0.25)
    ones = {"w": np.ones(1, np.float32)}
    for task, factor in ((0, 0.25), (1, 1.0)):
        state = State(ones, {}, {}, {}, np.int32(task), None, None)
        assert optimizer.updates(state, None, ones, ones)[0]["w"] == -factor
