"""PGMA and DGM, against their losses written out in NumPy."""

import itertools

import by_hand as hand
import jax
import numpy as np
import pytest
from by_hand import FIRST, KEY, NEW, OLD, SECOND, SETUP, Walk, real
from scipy.special import expit

import cljax
from cljax.methods import dgm, pgma
from cljax.models.generator import generate
from cljax.objectives.generative import gradient_penalty
from cljax.testing import SmallConvNet, digit_tasks

IMAGES, LABELS = real(SECOND)


def fixed_noise(key, shape, *_):
    return np.cos(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)


def perceptron(layers, rows):
    for name in ("Dense_0", "Dense_1"):
        rows = np.maximum(hand.dense(layers[name], rows), 0)
    return (
        np.tensordot(rows, layers["DenseGeneral_0"]["kernel"], 1) + layers["DenseGeneral_0"]["bias"]
    )


def mmd(codes, prior):
    def kernel(a, b):
        return 6 / (6 + np.square(a - b).sum())

    within = [np.mean([kernel(*p) for p in itertools.permutations(x, 2)]) for x in (codes, prior)]
    return sum(within) - 2 * np.mean([kernel(*p) for p in itertools.product(codes, prior)])


def test_pgma_generates_weights_from_codes_and_holds_every_layer_on_decoded_images(monkeypatch):
    def encode(params, pixels):
        return perceptron(params["encoder"], pixels - 0.5)

    def decode(params, codes):
        return expit(perceptron(params["decoder"], codes))

    def layers(params, pixels):
        hidden = hand.dense(params["backbone"]["dense0"], (pixels - 0.5) / 0.25)
        features, codes = np.maximum(hidden, 0), encode(params, pixels)
        scores = hand.dense(params["heads_class"]["dense"], features)
        scores += np.einsum("bu,buk->bk", features[:, :2], perceptron(params["generator"], codes))
        return codes, hidden, scores

    def change(now, then):
        return np.square(now - then).sum(axis=1).mean()

    setup = SETUP.replace(learning_rate=0.1)
    walk = Walk(pgma(setup, 7, 3, 5, 2, layer_weight=0.5, encoder_weight=2.0))
    monkeypatch.setattr(jax.random, "normal", fixed_noise)
    teacher = hand.on_host(walk.learn(FIRST).params)
    walk.next_task(NEW)
    params = hand.on_host(walk.step(SECOND).params)
    pixels, drawn = IMAGES.reshape(5, -1) / 255, fixed_noise(KEY, (7, 3))
    codes, _, scores = layers(params, pixels)
    assert walk.method.predict(walk.state, IMAGES) == pytest.approx(scores, abs=1e-5)

    recalled, again = decode(teacher, drawn), decode(params, drawn)
    drifts = [*map(change, layers(params, recalled), layers(teacher, recalled))]
    expected = (
        hand.cross_entropy(scores, LABELS)
        + 0.05 * change(decode(params, codes), pixels)
        + 10 * mmd(codes, drawn[:5])
        + np.dot([2.0, 0.5, 0.5], drifts)
        + 0.01 * (change(again, recalled) + change(encode(params, again), drawn))
    )
    walk.step(SECOND)
    assert min(drifts) > 1e-3 and walk.metrics["loss"] == pytest.approx(expected, 2e-5)


def test_pgma_learns_new_classes_through_batchnorm():
    options = {"learning_rate": 0.005, "epochs": 15, "batch_size": 16}
    run = cljax.fit(pgma, digit_tasks(), SmallConvNet(), **options)
    assert run.results["accuracy_matrix"][1][1] > 70


def test_the_gradient_penalty_of_a_quadratic_critic_has_a_closed_form():
    images = np.random.default_rng(0).normal(size=(5, 2, 2, 1))
    found = gradient_penalty(lambda x: (x**2).sum(axis=(1, 2, 3)), images, np.arange(5) < 4)
    slopes = 2 * np.linalg.norm(images[:4].reshape(4, -1), axis=1)
    assert found == pytest.approx(np.mean((slopes - 1) ** 2), 1e-5)


def painted(weights, masks, labels):
    masked = jax.tree.map(np.multiply, weights, masks)
    noise = fixed_noise(KEY, (len(labels), 128))
    return np.array(generate(masked, noise, np.array(labels), hand.SHAPE), np.float64)


def test_dgm_widens_its_generator_and_paints_an_old_task_exactly_as_it_did():
    walk = Walk(dgm(SETUP.replace(learning_rate=0.01), width=4, growth=2))
    first = walk.learn(FIRST).memory["generator"]
    masks = jax.tree.map(lambda scores: scores > 0, first["scores"])
    then, grown = painted(first["weights"], masks, OLD), walk.next_task(NEW).memory
    memory = walk.step(SECOND).memory
    masks = jax.tree.map(lambda each: each[0], memory["masks"])
    assert memory["generator"]["weights"]["pixels"].shape[2] == 6 and then.std() > 0.01
    np.testing.assert_allclose(painted(memory["generator"]["weights"], masks, OLD), then, atol=1e-6)
    moved = hand.flat(memory["generator"]["weights"]) != hand.flat(grown["generator"]["weights"])
    assert moved.mean() > 0.3 and not (moved * hand.flat(masks)).any()


def test_dgms_critic_and_generator_have_their_losses(monkeypatch):
    setup = SETUP.replace(learning_rate=0.01)
    walk = Walk(dgm(setup, 3, width=4, replay_weight=0.7, penalty_weight=0.4))
    walk.learn(hand.batch_of(1, [1, 1, 1]))  # one old class, so that it is the one drawn
    walk.next_task(NEW)
    state, seen = hand.on_host(walk.step(SECOND)), (1, 2, 3)
    monkeypatch.setattr(jax.random, "normal", fixed_noise)
    monkeypatch.setattr(jax.random, "uniform", lambda key, shape: np.full(shape, 0.25, np.float32))
    walk.method = dgm(setup, 3, width=4, replay_weight=0.7, penalty_weight=0.4)  # traced anew
    after = hand.on_host(walk.step(SECOND.replace(progress=np.float32(0.5))).params)

    weights, scores = (state.memory["generator"][name] for name in ("weights", "scores"))
    soft, old_masks = {k: expit(100 * e) for k, e in scores.items()}, state.memory["masks"]
    fake = 255 * painted(weights, soft, LABELS)
    old = 255 * painted(weights, {k: m[0] for k, m in old_masks.items()}, [1, 1, 1]).clip(0, 1)

    def critic(params, images):
        return hand.dense(params["heads_critic"]["dense"], hand.features(params, images)).mean()

    slopes = [
        255 * hand.gradient(lambda x: critic(state.params, x[None]), image)
        for image in 0.75 * IMAGES + 0.25 * fake
    ]
    expected = (
        critic(state.params, fake)
        - critic(state.params, IMAGES)
        + 0.4 * np.mean((np.linalg.norm(slopes, axis=1) - 1) ** 2)
        + hand.cross_entropy(hand.logits(state.params, IMAGES), LABELS, seen)
        + 0.7 * hand.cross_entropy(hand.logits(state.params, old), [1, 1, 1], seen)
    )
    assert walk.metrics["loss"] == pytest.approx(expected, 1e-4)
    claimed = hand.flat(soft)[hand.flat(old_masks) == 0].mean()
    expected = hand.cross_entropy(hand.logits(after, fake), LABELS, seen) - critic(after, fake)
    assert walk.metrics["generator_loss"] == pytest.approx(expected + 1e-3 * claimed, abs=2e-5)
