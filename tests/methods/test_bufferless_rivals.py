"""Each method's defining step, against its paper's loss written out in NumPy."""

import by_hand as hand
import jax
import numpy as np
import pytest
from by_hand import FIRST, KEY, NEW, OLD, SECOND, SETUP, Walk, assert_moved, gradient, real
from scipy.special import log_softmax, softmax

from cljax.methods.ewc import ewc
from cljax.methods.fetril import fetril
from cljax.methods.lwf import lwf
from cljax.methods.pass_ import pass_

IMAGES, LABELS = real(SECOND)


def fisher(params, batch):
    terms = []
    for row in np.flatnonzero(batch.mask):
        loss = hand.plain_loss(batch.replace(mask=np.arange(6) == row))
        terms.append(np.exp(-loss(hand.on_host(params))) * gradient(loss, params) ** 2)
    return np.mean(terms, axis=0)


def test_ewc_steps_as_if_it_kept_a_penalty_for_each_task():
    walk, pulls = Walk(ewc(SETUP, ewc_lambda=3.0)), []
    for batch in (FIRST, SECOND):
        params = walk.learn(batch).params
        pulls.append((fisher(params, batch), hand.flat(params)))
    before, after = walk.step(FIRST), walk.step(FIRST)
    penalty = sum(2 * 3.0 * weights * (hand.flat(before.params) - at) for weights, at in pulls)
    assert np.abs(penalty).max() > 0.01
    assert_moved(before, after, gradient(hand.plain_loss(FIRST), before.params) + penalty)


def test_lwf_distils_the_old_classes_outputs_on_new_images():
    walk = Walk(lwf(SETUP, distillation_weight=5.0, distillation_temperature=2.0))
    targets = softmax(hand.logits(hand.on_host(walk.learn(FIRST).params), IMAGES)[:, OLD] / 2, 1)
    walk.enter(NEW)
    before, after = walk.step(SECOND), walk.step(SECOND)

    def loss(params):
        scores = hand.logits(params, IMAGES)
        drift = -(targets * log_softmax(scores[:, OLD] / 2, axis=1)).sum(axis=1).mean()
        return hand.cross_entropy(scores, LABELS, NEW) + 5.0 * drift

    assert_moved(before, after, gradient(loss, before.params))


def test_pass_learns_turned_classes_beside_prototypes_and_distilled_features():
    walk = Walk(pass_(SETUP.replace(learning_rate=0.01), 0.5, 3.0, 2.0))
    first = hand.batch_of(1, [0, 0, 0, 0])  # one old class, so that its prototype is the one drawn
    ended = walk.learn(first)
    teacher = hand.on_host(ended.params)
    old = hand.features(teacher, real(first)[0])
    assert ended.memory["radius"] == pytest.approx(np.sqrt(old.var(axis=0).mean()), 1e-4)

    walk.enter(NEW)
    params = hand.on_host(walk.step(SECOND).params)
    heads = [params[f"heads_{name}"]["dense"] for name in ("class", "turn1", "turn2", "turn3")]
    pairs = [label + 4 * turn for turn in range(4) for label in (0, *NEW)]

    def pair_loss(features, labels):
        scores = np.hstack([hand.dense(head, features) for head in heads]) / 0.5
        return hand.cross_entropy(scores, labels, pairs)

    turned = np.concatenate([np.rot90(IMAGES, turn, axes=(1, 2)) for turn in range(4)])
    now = hand.features(params, turned)
    expected = (
        pair_loss(now, [label + 4 * turn for turn in range(4) for label in LABELS])
        + 3.0 * pair_loss(old.mean(axis=0, keepdims=True), [0])
        + 2.0 * np.linalg.norm(now - hand.features(teacher, turned), axis=1).mean()
    )
    step = jax.jit(walk.method.stages(0)[0].step)
    without_noise = walk.state.with_memory(radius=np.float32(0))
    assert step(without_noise, SECOND, KEY)[1]["loss"] == pytest.approx(expected, 1e-4)
    assert step(walk.state, SECOND, KEY)[1]["loss"] != pytest.approx(expected, 1e-3)


def test_fetril_trains_only_a_classifier_on_features_moved_to_the_old_means():
    walk = Walk(fetril(SETUP))
    frozen = walk.learn(FIRST).params
    params, (past_images, past_labels) = hand.on_host(frozen), real(FIRST)
    labels = np.array([*past_labels, *LABELS])
    features = hand.features(params, np.concatenate([past_images, IMAGES]))
    means = np.array([features[labels == k].mean(axis=0) for k in range(4)])
    rows, targets = list(features[5:]), list(LABELS)
    for old in OLD:
        source = max(NEW, key=lambda k, old=old: hand.unit(means[k]) @ hand.unit(means[old]))
        rows += list(features[labels == source] + means[old] - means[source])
        targets += [old] * np.sum(labels == source)

    classifier = {"kernel": np.linspace(-2, 2, 24).reshape(6, 4) ** 3, "bias": np.arange(4.0)}
    walk.enter(NEW)
    walk.state = walk.step(SECOND, stage=0, task=1).with_memory(classifier=classifier)
    state = walk.step(SECOND, stage=1, task=1)
    expected = hand.cross_entropy(hand.dense(classifier, hand.unit(np.array(rows))), targets)
    assert walk.metrics["loss"] == pytest.approx(expected, 1e-4)
    assert len(walk.method.stages(1)) == 2
    np.testing.assert_array_equal(hand.flat(state.params), hand.flat(frozen))
