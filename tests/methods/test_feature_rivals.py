"""IL2A, SSRE and MUC, against their losses written out in NumPy."""

import itertools
import sys

import by_hand as hand
import numpy as np
import optax
import pytest
from by_hand import FIRST, KEY, NEW, OLD, SECOND, SETUP, Walk, assert_moved, gradient, real
from scipy.special import log_softmax, softmax

from cljax.methods import il2a, muc, ssre
from cljax.methods.il2a import mixtures

IMAGES, LABELS = real(SECOND)
PAST_IMAGES, PAST_LABELS = real(FIRST)


def test_il2a_mixes_two_real_images_of_different_classes_and_numbers_the_pairs():
    places, mask = np.arange(60) % 4, np.arange(60) < 50
    mixed, pairs, is_real = map(np.array, mixtures(np.eye(60)[:, None, None], places, mask, KEY))
    numbers = {}
    for weights, pair in zip(mixed[is_real, 0, 0], pairs[is_real], strict=True):
        (rows,) = weights.nonzero()
        assert len(rows) == 2 and mask[rows].all() and weights.sum() == pytest.approx(1)
        assert weights.max() <= 0.6
        assert numbers.setdefault(frozenset(places[rows]), pair) == pair
    assert {*numbers} == {*map(frozenset, itertools.combinations(range(4), 2))}
    assert sorted(numbers.values()) == [*range(6)]


def test_il2a_learns_mixtures_beside_spread_old_means_and_distilled_features(monkeypatch):
    def halves(inputs, places, mask, key):
        return (inputs + inputs[:1]) / 2, 0 * places, mask & (places != places[0])

    monkeypatch.setattr(sys.modules[il2a.__module__], "mixtures", halves)
    walk = Walk(il2a(SETUP.replace(optimizer=optax.sgd(hand.RATE)), 2.0, 1, 1.25, 0.3, 0.2))
    teacher = hand.on_host(walk.learn(FIRST).params)
    old = [hand.features(teacher, PAST_IMAGES[np.equal(PAST_LABELS, k)]) for k in OLD]
    images = np.concatenate([IMAGES, IMAGES[LABELS == 3] / 2 + IMAGES[0] / 2])
    walk.next_task(NEW)
    before, after = walk.step(SECOND), walk.step(SECOND)

    def loss(params):
        now, head = hand.features(params, images), params["heads_class"]["dense"]
        scores = np.hstack([hand.dense(head, now), hand.dense(params["heads_pair"]["dense"], now)])
        recalled = np.array([hand.dense(head, rows.mean(axis=0)) for rows in old])
        for y, j in itertools.product(OLD, range(4)):
            gap = head["kernel"][:, j] - head["kernel"][:, y]
            recalled[y, j] += 1.25 * gap @ np.cov(old[y].T) @ gap
        return (
            hand.cross_entropy(scores / 2, [*LABELS, 4, 4], range(5))
            + 0.3 * hand.cross_entropy(recalled / 2, OLD)
            + 0.2 * np.linalg.norm(now - hand.features(teacher, images))
        )

    assert_moved(before, after, gradient(loss, before.params))


def test_ssre_trains_only_branches_and_head_by_each_images_likeness_to_old_classes():
    def features(params, images):
        layer = dict(params["backbone"]["conv"])
        layer["kernel"] = layer["kernel"].copy()
        layer["kernel"][1, 1] += params["branches"]["backbone"]["conv"]["kernel"]
        return np.maximum(hand.conv(layer, (images / 255 - 0.5) / 0.25), 0).reshape(len(images), -1)

    walk = Walk(ssre(hand.CONV_SETUP.replace(optimizer=optax.sgd(hand.RATE)), 2.0, 0.3, 0.2))
    teacher = hand.on_host(walk.learn(FIRST).params)
    means = np.array(
        [features(teacher, PAST_IMAGES[np.equal(PAST_LABELS, k)]).mean(0) for k in OLD]
    )
    walk.next_task(NEW)
    before, after = walk.step(SECOND, task=1), walk.step(SECOND, task=1)
    likeness = hand.unit(features(hand.on_host(before.params), IMAGES)) @ hand.unit(means).T
    likeness = likeness.max(axis=1)

    def loss(params):
        now = features(params | {"backbone": teacher["backbone"]}, IMAGES)
        head = params["heads_class"]["dense"]
        losses = -log_softmax(hand.dense(head, now) / 2, axis=1)[range(5), LABELS]
        return (
            np.mean((1 - likeness) * losses)
            + 0.2 * likeness @ np.linalg.norm(now - features(teacher, IMAGES), axis=1)
            + 0.3 * hand.cross_entropy(hand.dense(head, means) / 2, OLD)
        )

    assert_moved(before, after, gradient(loss, before.params))

    params, folded = hand.on_host(after.params), walk.apply(walk.method.stages(1)[0].end)
    expected = hand.dense(params["heads_class"]["dense"], features(params, IMAGES))
    assert hand.flat(params["branches"]).any() and not hand.flat(folded.params["branches"]).any()
    assert hand.CONV_SETUP.predict(folded, IMAGES) == pytest.approx(expected, abs=1e-5)


def test_mucs_side_heads_disagree_on_unlabelled_images_and_are_then_distilled():
    walk = Walk(muc(SETUP, side_weight=3.0))
    walk.enter(OLD)
    teacher = hand.on_host(walk.step(FIRST).params)
    heads = hand.on_host(walk.apply(walk.method.stages(0)[1].begin).memory["side"])
    strangers = hand.batch_of(7, []).images

    def sides(params, images):
        return hand.dense(heads, hand.features(params, images))

    heads_after = walk.step(FIRST.replace(unlabelled=strangers), stage=1).memory["side"]
    fit = sum(hand.cross_entropy(each, PAST_LABELS, OLD) for each in sides(teacher, PAST_IMAGES))
    answers = softmax(sides(teacher, strangers[:5])[..., OLD], axis=-1)
    gaps = sum(np.abs(p - q).mean() for p, q in itertools.combinations(answers, 2))
    assert gaps > 0.1 and walk.metrics["loss"] == pytest.approx(fit - gaps, 1e-5)

    heads = hand.on_host(heads_after)
    walk.end_task()
    walk.state = walk.next_task(NEW).replace(task=np.int32(3))
    before, after = walk.step(SECOND), walk.step(SECOND)

    def loss(params):
        scores = hand.logits(params, IMAGES)
        pairs = zip(sides(params, IMAGES), sides(teacher, IMAGES), strict=True)
        drift = 3.0 * np.mean([hand.distillation(now, then, OLD) for now, then in pairs])
        drift += hand.distillation(scores, hand.logits(teacher, IMAGES), OLD)
        return hand.cross_entropy(scores, LABELS, NEW) / 4 + 3 / 4 * drift

    assert_moved(before, after, gradient(loss, before.params))
