"""MIR, GDumb, SCR, RanDumb and the buffer's head, against their definitions in NumPy."""

import by_hand as hand
import chex
import jax
import numpy as np
import pytest
from by_hand import FIRST, KEY, NEW, OLD, RATE, SECOND, SETUP, Walk, assert_moved, gradient, real
from jax.flatten_util import ravel_pytree
from scipy.special import log_softmax, logsumexp

import cljax
from cljax.data.augment import cut_and_mix
from cljax.memory import Reservoir
from cljax.memory.balanced import add_balanced
from cljax.methods import (
    Rule,
    chain,
    er,
    gdumb,
    mir,
    randumb,
    scr,
    sgd,
    supervised,
    with_buffer_head,
    with_weight_average,
)

PAST_IMAGES, PAST_LABELS = real(FIRST)
IMAGES, LABELS = real(SECOND)


@pytest.mark.parametrize("is_chained", [False, True])
def test_mir_replays_the_images_whose_loss_the_batch_would_raise_most(is_chained):
    method = mir(SETUP, buffer_size=8, replay_batch_size=2, candidates=8)
    walk = Walk(chain(supervised(SETUP, Rule()), method) if is_chained else method)
    walk.learn(FIRST)
    before, after = walk.enter(NEW), walk.step(SECOND)
    weights, unflatten = ravel_pytree(before.params)
    trial = unflatten(weights - RATE * np.float32(gradient(hand.plain_loss(SECOND), before.params)))
    old, new = (
        -log_softmax(hand.logits(hand.on_host(params), PAST_IMAGES), axis=1)[range(5), PAST_LABELS]
        for params in (before.params, trial)
    )
    worst = np.argsort(new - old)[-2:]
    assert set(worst) != {0, 1}
    images, labels = np.r_[IMAGES, PAST_IMAGES[worst]], np.r_[LABELS, PAST_LABELS[worst]]
    direction = gradient(
        lambda p: hand.cross_entropy(hand.logits(p, images), labels), before.params
    )
    assert_moved(before, after, direction)


@pytest.mark.parametrize("seed", range(3))
def test_a_balanced_buffer_has_the_counts_of_a_plain_loop(seed):
    random, counts = np.random.default_rng(seed), np.zeros(4, int)
    labels = np.sort(random.choice(4, 120, p=[0.6, 0.04, 0.16, 0.2])).astype(np.int32)
    mask, ids = random.random(120) < 0.8, np.arange(120, dtype=np.int32)
    buffer = Reservoir.empty(22, {"labels": labels[0], "ids": ids[0]})
    add = jax.jit(add_balanced, static_argnames="classes")
    for rows in ids.reshape(-1, 10):
        buffer = add(buffer, {"labels": labels[rows], "ids": rows}, KEY, mask[rows], classes=4)
        for label in labels[rows][mask[rows]]:
            if counts.sum() < 22 or counts[label] + 1 < counts.max():
                counts[counts.argmax()] -= counts.sum() == 22
                counts[label] += 1
        held = np.asarray(buffer.rows["ids"])[np.asarray(buffer.filled)]
        assert np.bincount(labels[held], minlength=4).tolist() == counts.tolist()
    assert len(set(held)) == 22 and mask[held].all()
    np.testing.assert_array_equal(buffer.rows["labels"], labels[held])


@pytest.mark.parametrize(("step", "factor"), [(0, 0.1), (4, 1), (6, 0.505), (8, 1), (12, 0.505)])
def test_gdumb_trains_on_its_buffer_alone_with_warm_restarts(step, factor):
    walk = Walk(gdumb(SETUP.replace(epochs=16), buffer_size=8, replay_batch_size=8, cutmix=0.0))
    before = walk.step(FIRST)
    assert walk.method.stages(0)[1].steps == 16
    after = walk.step(SECOND.replace(progress=np.float32(step / 16), steps=np.float32(16)), 1)
    assert_moved(before, after, factor * gradient(hand.plain_loss(FIRST), before.params))


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_gdumb_keeps_nothing_of_its_training(is_pretrained):
    walk = Walk(gdumb(SETUP.replace(is_pretrained=is_pretrained), 8, 8))
    untrained, trained = walk.state, walk.learn(FIRST)
    assert np.any(hand.flat(trained.params) != hand.flat(untrained.params))
    start_over = jax.jit(walk.method.stages(1)[1].begin)
    first, second = (start_over(state, jax.random.key(1)) for state in (untrained, trained))
    chex.assert_trees_all_equal(
        (first.params, first.optimizers), (second.params, second.optimizers)
    )
    assert np.array_equal(hand.flat(second.params), hand.flat(untrained.params)) == is_pretrained


def test_cutmix_pastes_one_box_and_reports_its_share():
    black, mix = np.zeros((2, 20, 30, 3), np.float32), jax.jit(cut_and_mix)
    shares = []
    for seed in range(20):
        mixed, share = map(np.asarray, mix(black, black + 1, 0.25, jax.random.key(seed)))
        box = mixed[0, :, :, 0]
        assert (mixed == np.outer(box.any(1), box.any(0))[..., None]).all()
        assert share == pytest.approx(box.mean())
        shares.append(share)
    assert min(shares) < max(shares) == pytest.approx(0.25)
    assert mix(black, black + 1, 0.0, KEY)[1] == 0


def supcon(images, labels):
    """With crops of the whole image and no flip, both views are the image."""

    def loss(params):
        head, y = params["heads_projection"], np.tile(labels, 2)
        hidden = np.maximum(hand.dense(head["hidden"]["dense"], hand.features(params, images)), 0)
        z = np.tile(hand.unit(hand.dense(head["output"]["dense"], hidden)), (2, 1))
        terms = []
        for i, row in enumerate(z @ z.T / 0.5):
            others = np.arange(len(z)) != i
            terms.append(logsumexp(row[others]) - row[others & (y == y[i])].mean())
        return np.mean(terms)

    return loss


def test_scr_descends_supcon_and_reviews_its_buffer_at_a_tenth_of_the_rate():
    walk = Walk(scr(SETUP, buffer_size=36, replay_batch_size=12, temperature=0.5, least_area=1.0))
    biased = jax.tree.map(lambda x: x + 0.1 * (x.ndim == 1), walk.state.params)  # no zero rows
    walk.state = walk.state.replace(params=biased)
    before, after = walk.step(FIRST), walk.step(SECOND)
    loss = supcon(np.r_[IMAGES, PAST_IMAGES], np.r_[LABELS, PAST_LABELS])
    assert walk.metrics["loss"] == pytest.approx(loss(hand.on_host(before.params)), 1e-4)
    assert walk.method.stages(0)[1].steps == 3
    reviewed = walk.step(FIRST.replace(steps=np.float32(3)), 1)
    assert_moved(after, reviewed, 0.1 * gradient(loss, after.params))
    past_the_rows = FIRST.replace(steps=np.float32(3), progress=np.float32(1 / 3))
    chex.assert_trees_all_equal(walk.step(past_the_rows, 1), reviewed)


@pytest.mark.parametrize(("ridge", "mirror"), [(0.0, False), (0.5, True)])
def test_the_buffers_head_is_solved_on_the_averaged_weights(ridge, mirror):
    walk = Walk(with_buffer_head(with_weight_average(er(SETUP, 12, 4), power=0), ridge, mirror))
    first = hand.batch_of(1, [0, 1, 1, 0])
    trained = [
        hand.on_host(walk.learn(batch).params) for batch in (first, hand.batch_of(2, [2, 2]))
    ]
    params = jax.tree.map(lambda a, b: (a + b) / 2, *trained)

    def features(images):
        mirrored = hand.features(params, images[:, :, ::-1])
        return hand.unit(hand.features(params, images) + mirror * mirrored)

    rows, targets = features(np.r_[first.images[:4], IMAGES[:2]]), np.eye(3)[[0, 1, 1, 0, 2, 2]]
    expected = features(IMAGES) @ hand.unit(targets.T @ rows).T
    if ridge:
        centred = rows - rows.mean(0)
        gram = centred.T @ centred
        weights = np.linalg.solve(gram + ridge * gram.trace() / 6 * np.eye(6), centred.T @ targets)
        expected = (features(IMAGES) - rows.mean(0)) @ weights + 1 / 3
    logits = np.asarray(walk.method.predict(walk.state, IMAGES))
    np.testing.assert_allclose(logits[:, :3], 10 * expected, atol=1e-3)
    assert (logits[:, 3] < logits[:, :3].min(axis=1)).all()  # the class with no image


def test_randumb_is_shrunk_lda_on_features_of_the_gaussian_kernel():
    walk = Walk(randumb(SETUP, features=1001, mirror=True))
    walk.learn(FIRST)
    memory = hand.on_host(walk.learn(SECOND, task=1).memory)
    images, labels = np.r_[PAST_IMAGES, IMAGES], np.tile(np.r_[PAST_LABELS, LABELS], 2)
    pixels = (np.r_[images, images[:, :, ::-1]].reshape(20, 4) / 255 - 0.5) / 0.25
    gamma = 1 / (4 * pixels[:5].var())
    angles = np.sqrt(2 * gamma) * pixels @ memory["projection"] + memory["phases"]
    z = np.sqrt(2 / 1001) * np.cos(angles)
    kernel = np.exp(-gamma * np.square(pixels[:, None] - pixels).sum(-1))
    np.testing.assert_allclose(z @ z.T, kernel, atol=0.12)

    means = np.stack([z[labels == label].mean(0) for label in OLD + NEW])
    covariance = np.cov((z - means[labels]).T, bias=True)
    mu, alpha = covariance.trace() / 1001, np.mean(covariance**2)
    share = (alpha + mu**2) / (21 * (alpha - mu**2 / 1001))
    assert 0 < share < 1
    weights = np.linalg.solve((1 - share) * covariance + share * mu * np.eye(1001), means.T)
    expected = z[:10] @ weights - np.diag(means @ weights) / 2
    logits = walk.method.predict(walk.state, images)
    np.testing.assert_allclose(logits, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: mir(SETUP, replay_batch_size=64), "64 of its 50 candidates"),
        (lambda: gdumb(SETUP.replace(has_boundaries=False)), "needs task boundaries"),
        (lambda: randumb(SETUP.replace(image_shape=(224, 224, 3)), 25_000), "data.image_size"),
        (lambda: jax.eval_shape(with_buffer_head(sgd(SETUP)).init, KEY), "keeps one"),
    ],
)
def test_what_cannot_work_is_refused(build, reason):
    with pytest.raises(cljax.UserError, match=reason):
        build()
