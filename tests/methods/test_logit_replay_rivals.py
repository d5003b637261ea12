"""FDR, CoCa and DualNet, against their losses written out in NumPy."""

import sys

import by_hand as hand
import jax
import numpy as np
import pytest
from by_hand import FIRST, KEY, NEW, OLD, SECOND, SETUP, Walk, assert_moved, gradient, real
from scipy.special import log_softmax, softmax

from cljax.methods import coca, dualnet, fdr
from cljax.methods.coca import propagated, transformed
from cljax.objectives.contrastive import barlow_twins_loss

IMAGES, LABELS = real(SECOND)
STORED, STORED_LABELS = real(FIRST)


def projection(params, features):
    head = params["heads_projection"]
    hidden = np.maximum(hand.dense(head["hidden"]["dense"], features), 0)
    return hand.dense(head["output"]["dense"], hidden)


def test_fdr_holds_stored_images_to_the_probabilities_at_their_tasks_end():
    walk = Walk(fdr(SETUP, 8, 8, distance_weight=3.0))
    then = softmax(hand.logits(hand.on_host(walk.learn(FIRST).params), STORED), axis=1)
    walk.next_task(NEW)
    before, after = walk.step(SECOND), walk.step(SECOND)

    def loss(params):
        gaps = softmax(hand.logits(params, STORED), axis=1) - then
        return hand.plain_loss(SECOND)(params) + 3.0 * np.linalg.norm(gaps, axis=1).mean()

    assert_moved(before, after, gradient(loss, before.params))


def spread(scores, embeddings):
    z, identity = hand.unit(embeddings), np.eye(len(scores))
    affinities = softmax(z @ z.T - 0.1 * identity, axis=1)
    return 0.9 * np.linalg.solve(identity - 0.1 * affinities, scores)


def test_cocas_propagation_solves_its_linear_system_over_the_real_rows():
    scores, embeddings = np.random.default_rng(0).normal(size=(2, 7, 4))
    found = propagated(scores, embeddings, np.arange(7) < 5)[:5]
    np.testing.assert_allclose(found, spread(scores[:5], embeddings[:5]), atol=1e-5)


def test_cocas_ways_are_four_crops_in_four_turns():
    ramps = np.stack(np.indices((200, 200)), axis=-1).astype(np.float32)
    views = np.array(transformed(np.stack([ramps] * 16), np.arange(16), KEY))
    for way, view in enumerate(views):
        upright = np.rot90(view, -(way % 4))
        sides = upright[-1, -1] - upright[0, 0] + 1
        assert sides.tolist() == [[163, 163], [200, 133], [151, 200], [200, 200]][way // 4]


def test_coca_adds_calibrated_logits_a_second_replay_and_both_self_supervised_losses(monkeypatch):
    monkeypatch.setattr(sys.modules[coca.__module__], "transformed", lambda x, *_: x[:, ::-1])
    walk = Walk(coca(SETUP, 8, 8, logit_weight=40.0, label_weight=0.6))
    stored = hand.logits(hand.on_host(walk.state.params), STORED)
    walk.learn(FIRST)
    params = hand.on_host(walk.next_task(NEW).params)
    # With one row of weights for all 16 ways, it does not matter which were drawn.
    params["heads_way"] = jax.tree.map(np.zeros_like, params["heads_way"])
    walk.state = walk.state.replace(params=params)
    walk.step(SECOND)

    scores = hand.logits(params, STORED)
    targets = 0.99 * stored + 0.01 * spread(
        scores, projection(params, hand.features(params, STORED))
    )
    images, labels = np.concatenate([IMAGES, STORED]), np.tile([*LABELS, *STORED_LABELS], 2)
    z = hand.unit(projection(params, hand.features(params, np.vstack([images, images[:, ::-1]]))))
    logs = log_softmax(z @ z.T / 0.07 - 1e9 * np.eye(20), axis=1)
    positives = (labels[:, None] == labels) & ~np.eye(20, dtype=bool)
    expected = (
        hand.cross_entropy(hand.logits(params, IMAGES), LABELS, NEW)
        + 40.0 * np.square(scores - targets).mean()
        + 0.6 * hand.cross_entropy(scores, STORED_LABELS)
        + 0.3 * (np.log(16) - logs.mean(axis=1, where=positives).mean())
    )
    assert walk.metrics["loss"] == pytest.approx(expected, 1e-4)


def barlow_twins(a, b):
    a, b = ((view - view.mean(axis=0)) / np.sqrt(view.var(axis=0) + 1e-5) for view in (a, b))
    c = a.T @ b / len(a)
    return np.square(1 - np.diag(c)).sum() + 2e-3 * np.square(c - np.diag(np.diag(c))).sum()


def test_barlow_twins_takes_its_correlations_over_the_real_rows():
    a, b = np.random.default_rng(0).normal(size=(2, 9, 5))
    found = barlow_twins_loss(a, a + b, np.arange(9) < 7, 2e-3)
    assert found == pytest.approx(barlow_twins(a[:7], (a + b)[:7]), 1e-5)


def gated_logits(params, images):
    inputs = (images / 255 - 0.5) / 0.25
    gates = np.maximum(hand.conv(params["fast"]["0"], inputs), 0)
    features = np.maximum(gates * hand.conv(params["backbone"]["conv"], inputs), 0)
    return hand.dense(params["heads_class"]["dense"], features.reshape(len(images), -1))


def test_dualnet_takes_two_steps_through_its_gates_with_distillation():
    walk = Walk(dualnet(hand.CONV_SETUP, 8, 8, slow_rounds=0, distillation_weight=4.0))
    params = hand.on_host(walk.learn(FIRST).params)
    then = log_softmax(gated_logits(params, STORED)[:, OLD] / 2, axis=1)
    del params["heads_projection"]  # no supervised step moves it

    def loss(params):
        scores = gated_logits(params, STORED)
        terms = np.exp(then) * (then - log_softmax(scores[:, OLD] / 2, axis=1))
        drift = 10 / 4 * terms.sum(axis=1).mean()
        new = hand.cross_entropy(gated_logits(params, IMAGES), LABELS)
        return new + hand.cross_entropy(scores, STORED_LABELS) + 4.0 * drift

    for _ in range(2):
        slopes = iter(gradient(loss, params))
        for leaf in jax.tree.leaves(params):
            leaf -= hand.RATE * np.fromiter(slopes, float, leaf.size).reshape(leaf.shape)
    walk.next_task(NEW)
    moved = walk.step(SECOND).params
    np.testing.assert_allclose(
        hand.flat({k: moved[k] for k in params}), hand.flat(params), atol=2e-5
    )


def test_dualnet_keeps_its_share_of_the_slow_learners_movement():
    def movement(share):
        setup = hand.CONV_SETUP.replace(learning_rate=0.0)
        walk = Walk(dualnet(setup, 8, 8, slow_learning_rate=0.01, slow_share=share))
        return -hand.flat(walk.enter(OLD).params) + hand.flat(walk.step(FIRST).params)

    whole = movement(1.0)
    assert np.abs(whole).max() > 1e-3
    np.testing.assert_allclose(movement(0.05), 0.05 * whole, atol=1e-6)
