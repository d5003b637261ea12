"""PyCIL's methods, against their losses and corrections written out in NumPy."""

import by_hand as hand
import jax
import numpy as np
import pytest
from by_hand import FIRST, NEW, OLD, SECOND, SETUP, Walk, assert_moved, gradient, real
from scipy.optimize import minimize

from cljax.methods import bic, der_expand, wa
from cljax.methods.bic import fit_correction

IMAGES, LABELS = real(SECOND)
# A buffer of 8 keeps all five images of the first task.
BOTH = [np.concatenate(parts) for parts in zip(real(SECOND), real(FIRST), strict=True)]


def halves(scores, past, labels):
    return (hand.cross_entropy(scores, labels) + hand.distillation(scores, past, OLD)) / 2


def aligned(kernel):
    norms = np.linalg.norm(kernel, axis=0)
    return kernel * [1, 1, *[norms[OLD].mean() / norms[NEW].mean()] * 2]


def test_wa_weighs_distillation_by_the_old_classes_share_and_then_evens_the_norms():
    walk, (images, labels) = Walk(wa(SETUP, 8, 8, candidates=8)), BOTH
    past = hand.logits(hand.on_host(walk.learn(FIRST).params), images)
    walk.next_task(NEW)
    before, after = walk.step(SECOND), walk.step(SECOND)
    slopes = gradient(lambda p: halves(hand.logits(p, images), past, labels), before.params)
    assert_moved(before, after, slopes)

    kernel = hand.on_host(after.params)["heads_class"]["dense"]["kernel"]
    ended = walk.end_task()
    assert not np.allclose(aligned(kernel), kernel, rtol=0.01)
    for params in (ended.params, ended.memory["teacher"].params):
        np.testing.assert_allclose(params["heads_class"]["dense"]["kernel"], aligned(kernel), 1e-5)


def test_bics_pair_is_the_minimum_of_the_class_balanced_cross_entropy():
    random = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2, 3, 3], [5, 10, 30, 20, 15])
    scores = random.normal(size=(80, 5)) + 1.5 * np.eye(5)[labels]
    scores[:, 2:] = 2 * scores[:, 2:] + 1
    mask, new, seen = np.arange(80) < 65, np.isin(range(5), NEW), np.arange(5) < 4

    def loss(pair):
        corrected = np.where(new, pair[0] * scores + pair[1], scores)
        own = [mask & (labels == k) for k in range(4)]
        return sum(hand.cross_entropy(corrected[rows], labels[rows]) for rows in own)

    found = jax.jit(fit_correction)(scores, labels, mask, new, seen)
    np.testing.assert_allclose(found, minimize(loss, [1, 0]).x, atol=1e-3)


def test_bic_corrects_with_one_exemplar_of_each_class():
    walk = Walk(bic(SETUP, 2, 2, candidates=8))
    stored = jax.tree.map(np.array, walk.learn(FIRST).memory["buffer"].rows)
    assert sorted(stored["labels"]) == [0, 1]
    walk.next_task(NEW)
    walk.step(SECOND, stage=0)
    walk.apply(walk.method.stages(1)[0].end)
    images = np.concatenate([IMAGES[:2], stored["images"]])  # one image of each new class
    plain = hand.logits(hand.on_host(walk.state.params), images)
    labels, everything = np.append(LABELS[:2], stored["labels"]), np.ones(4, bool)
    a, b = fit_correction(plain, labels, everything, np.isin(range(4), NEW), everything)
    corrections = walk.end_task().memory["corrections"]
    assert corrections[:, 2].any()
    np.testing.assert_allclose(corrections[:, 2], [a - 1, b], atol=0.02)


def test_bic_trains_without_the_held_out_images_and_corrects_new_classes_on_them():
    walk = Walk(bic(SETUP, 8, 8, candidates=8))
    first = walk.learn(FIRST)
    assert not first.memory["corrections"].any()
    stored = {name: np.array(column[:5]) for name, column in first.memory["buffer"].rows.items()}
    walk.next_task(NEW)
    walk.step(SECOND, stage=0)
    walk.apply(walk.method.stages(1)[0].end)
    # The first image of each new class, and the second exemplar of each old one.
    held = np.array([True, True, False, False, False, *(stored["ranks"] == 1)])
    images, labels = np.concatenate([IMAGES, stored["images"]]), np.append(LABELS, stored["labels"])
    assert sorted(labels[held]) == [0, 1, 2, 3]
    past = hand.logits(hand.on_host(first.params), images[~held])
    before, after = walk.state, walk.step(SECOND, stage=1)

    def loss(params):
        return halves(hand.logits(params, images[~held]), past, labels[~held])

    assert_moved(before, after, gradient(loss, before.params))

    plain = hand.logits(hand.on_host(after.params), images)
    a, b = fit_correction(plain, labels, held, np.isin(range(4), NEW), np.ones(4, bool))
    corrected = walk.method.predict(walk.end_task(), images)
    assert abs(a - 1) + abs(b) > 0.1
    np.testing.assert_allclose(corrected, plain * [1, 1, a, a] + np.array([0, 0, b, b]), atol=0.01)


def test_der_expand_joins_frozen_and_new_features_and_tells_new_classes_from_old():
    walk, (images, labels) = Walk(der_expand(SETUP, 8, 8, 8, auxiliary_weight=0.7)), BOTH
    first = hand.on_host(walk.learn(FIRST).params)
    frozen, grown = hand.features(first, images), walk.next_task(NEW)
    np.testing.assert_array_equal(grown.params["earlier"], first["heads_class"]["dense"]["kernel"])
    before, after = walk.step(SECOND), walk.step(SECOND)

    def loss(params):
        scores = hand.logits(params, images) + frozen @ params["earlier"]
        newest = hand.dense(params["heads_newest"]["dense"], hand.features(params, images))
        second = hand.cross_entropy(newest, np.where(labels < 2, 0, labels + 1), (0, 3, 4))
        return hand.cross_entropy(scores, labels) + 0.7 * second

    assert_moved(before, after, gradient(loss, before.params))

    params = hand.on_host(after.params)
    head = params["heads_class"]["dense"]
    kernel = aligned(np.vstack([params["earlier"], head["kernel"]]))
    expected = np.hstack([frozen, hand.features(params, images)]) @ kernel + head["bias"]
    assert walk.method.predict(walk.end_task(), images) == pytest.approx(expected, abs=1e-4)
