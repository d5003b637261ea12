import chex
import jax
import numpy as np
import pytest
from support import leaves, make_batch

from cljax import UserError
from cljax.core import Method
from cljax.methods import Rule, Setup, supervised
from cljax.methods.er import er
from cljax.methods.oewc import oewc
from cljax.methods.tarc import tarc
from cljax.models.heads import LinearHead
from cljax.models.mlp import MLP
from cljax.models.network import Network
from cljax.objectives import rotation_loss

KEY = jax.random.key(0)
SETUP = Setup(Network(MLP((8,)), {"class": LinearHead(3)}), (4, 4, 1), 3, epochs=10)
BATCH = make_batch(0, (4, 4, 1), real=5)


def plan(method):
    return [(stage.name, stage.epochs) for stage in method.stages(0)]


def moved(before, after):
    """The parts of the network whose parameters differ."""
    return {
        part
        for part in before.params
        if not jax.tree.all(jax.tree.map(np.array_equal, before.params[part], after.params[part]))
    }


@pytest.mark.parametrize(
    ("epochs", "gamma", "first"), [(50, 0.9, 45), (2, 0.6, 1), (5, 0.2, 1), (100, 0.29, 29)]
)
def test_gamma_splits_the_budget(epochs, gamma, first):
    method = tarc(er(SETUP.replace(epochs=epochs)), gamma=gamma)
    assert plan(method) == [("contrastive", first), ("supervised", epochs - first)]


@pytest.mark.parametrize(("epochs", "gamma"), [(1, 0.9), (10, 0.05), (10, 1.0), (1.5, 0.9)])
def test_a_stage_of_less_than_one_epoch_is_refused(epochs, gamma):
    with pytest.raises(UserError, match="each must be at least 1"):
        tarc(er(SETUP.replace(epochs=epochs)), gamma=gamma)


def test_on_a_stream_the_stages_share_one_pass():
    base = er(SETUP.replace(epochs=1, has_boundaries=False))
    first, second = tarc(base, gamma=0.25).stages(0)
    assert (first.start, first.epochs, second.start, second.epochs) == (0, 0.25, 0.25, 0.75)
    with pytest.raises(UserError, match="strictly between"):
        tarc(base, gamma=1.0)


def test_the_bases_closing_stages_come_last():
    assert plan(tarc(oewc(SETUP))) == [("contrastive", 9), ("supervised", 1), ("fisher", 1)]


def test_without_the_contrastive_stage_the_other_gets_the_whole_budget():
    assert plan(tarc(er(SETUP), contrastive="none")) == [("supervised", 10)]


def test_what_tarc_cannot_wrap_or_turn_is_refused():
    base = er(SETUP)
    with pytest.raises(UserError, match="supervised"):
        tarc(Method(init=base.init, stages=base.stages, predict=base.predict))
    oblong = er(SETUP.replace(image_shape=(4, 6, 1)))
    with pytest.raises(UserError, match="square"):
        tarc(oblong)
    assert len(plan(tarc(oblong, auxiliary="none"))) == 2


@pytest.fixture(scope="module")
def replaying():
    """TARC over ER with a penalty that no step could miss, and its untrained state."""
    rule = er(SETUP, 12, 4).rule.replace(penalty=lambda state, params: np.float32(1000))
    method = tarc(supervised(SETUP, rule))
    return method, jax.jit(method.init)(KEY)


def test_the_first_stage_reads_the_buffer_and_only_the_second_writes_it(replaying):
    method, untrained = replaying
    first, second = (jax.jit(stage.step) for stage in method.stages(0))
    filled, metrics = second(untrained, BATCH, KEY)
    buffer = filled.memory["buffer"]
    assert buffer.offered == 5
    np.testing.assert_array_equal(buffer.rows["images"][:5], BATCH.images[:5])  # not turned
    assert moved(untrained, filled) == {"backbone", "heads_class", "heads_rotation"}
    assert metrics["loss"] > 1000

    after, metrics = first(filled, BATCH, KEY)
    chex.assert_trees_all_equal(after.memory, filled.memory)
    assert moved(filled, after) == {"backbone", "heads_projection"}
    assert metrics["loss"] < 1000
    assert metrics["loss"] != first(filled.replace(memory=untrained.memory), BATCH, KEY)[1]["loss"]

    # Adam's first step moves a weight by its rate, and its count outlasts the task.
    steps = jax.tree.map(lambda a, b: np.abs(a - b).max(), after.params, filled.params)
    assert max(jax.tree.leaves(steps)) == pytest.approx(3e-4, rel=1e-2)
    assert method.end_task(after).optimizers["contrastive"][0].count == 1


def test_alpha_and_beta_weigh_the_class_and_the_rotation_loss():
    def keep(state, forward, gradients, key):
        return state.with_memory(inputs=forward.inputs, outputs=forward.outputs)

    method = tarc(supervised(SETUP, Rule(after_step=keep)), alpha=0.3, beta=2.0, contrastive="none")
    (stage,) = method.stages(0)
    state, metrics = jax.jit(lambda: stage.step(method.init(KEY), BATCH, KEY))()
    turns = [
        next(turn for turn in range(4) if np.allclose(np.rot90(image, turn) / 255, seen))
        for image, seen in zip(BATCH.images, np.asarray(state.memory["inputs"]), strict=True)
    ]
    assert len(set(turns)) > 1
    outputs = state.memory["outputs"]
    expected = jax.jit(rotation_loss)(
        outputs["class"],
        BATCH.labels,
        outputs["rotation"],
        np.array(turns),
        alpha=0.3,
        beta=2.0,
        mask=BATCH.mask,
    )
    assert metrics["loss"] == pytest.approx(float(expected), rel=1e-5)


def test_with_both_stages_off_tarc_is_its_base():
    def after_one_step(method):
        (stage,) = method.stages(0)
        return leaves(jax.jit(lambda: stage.step(method.init(KEY), BATCH, KEY))())

    base = er(SETUP, 12, 4)
    plain = after_one_step(base)
    wrapped = after_one_step(tarc(base, contrastive="none", auxiliary="none"))
    chex.assert_trees_all_close({path: wrapped[path] for path in plain}, plain, atol=1e-7)
