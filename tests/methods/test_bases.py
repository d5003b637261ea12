"""SGD, ER, oEWC and SI on softmax regression, whose gradients NumPy has in closed form."""

import jax
import numpy as np
import pytest
from scipy.special import softmax
from support import make_batch

from cljax.methods import Setup
from cljax.methods.er import er
from cljax.methods.oewc import oewc
from cljax.methods.sgd import sgd
from cljax.methods.si import si
from cljax.models.heads import LinearHead
from cljax.models.mlp import MLP
from cljax.models.network import Network

RATE, KEY = 0.3, jax.random.key(0)
# The small `std` makes the inputs large, so that some gradients pass SI's bound of 1.
NETWORK = Network(MLP(()), {"class": LinearHead(3, use_bias=False)}, mean=(0.5,), std=(0.125,))
SETUP = Setup(NETWORK, (2, 2, 1), 3, learning_rate=RATE)
TASKS = [
    [make_batch(2 * task + step, (2, 2, 1), real=6 - 2 * step) for step in range(2)]
    for task in range(3)
]


def kernel(tree):
    (leaf,) = jax.tree.leaves(tree)
    return np.array(leaf, np.float64)


def per_example(weights, *batches):
    """Returns each real example's likelihood [N] and the gradient of its loss [N, 4, 3]."""
    images = np.concatenate([batch.images[batch.mask] for batch in batches])
    is_label = np.eye(3)[np.concatenate([batch.labels[batch.mask] for batch in batches])]
    inputs = (images.reshape(-1, 4) / 255 - 0.5) / 0.125
    probabilities = softmax(inputs @ weights, axis=1)
    gradients = inputs[:, :, None] * (probabilities - is_label)[:, None]
    return (probabilities * is_label).sum(axis=1), gradients


def train(method):
    """Returns the initial weights and the final state."""
    state = jax.jit(method.init)(KEY)
    initial = kernel(state.params)
    steps, end_task = [jax.jit(stage.step) for stage in method.stages(0)], jax.jit(method.end_task)
    for batches in TASKS:
        for step in steps:
            for batch in batches:
                state, _ = step(state, batch, KEY)
        state = end_task(state)
    return initial, state


@pytest.fixture(scope="module")
def plain():
    return train(sgd(SETUP))


def test_sgd_follows_the_mean_gradient(plain):
    weights, state = plain
    for batch in (batch for task in TASKS for batch in task):
        weights = weights - RATE * per_example(weights, batch)[1].mean(axis=0)
    np.testing.assert_allclose(kernel(state.params), weights, atol=1e-5)


def test_oewc_matches_numpy_and_differs_from_sgd(plain):
    weights, state = train(oewc(SETUP, ewc_lambda=0.7, ewc_decay=0.5))
    anchor, fisher = weights, 0 * weights
    for batches in TASKS:
        for batch in batches:
            gradient = per_example(weights, batch)[1].mean(axis=0)
            weights = weights - RATE * (gradient + 2 * 0.7 * fisher * (weights - anchor))
        likelihoods, gradients = per_example(weights, *batches)
        fisher = 0.5 * fisher + (likelihoods[:, None, None] * gradients**2).mean(axis=0)
        anchor = weights
    np.testing.assert_allclose(kernel(state.params), weights, atol=1e-5)
    np.testing.assert_allclose(kernel(state.memory["fisher"]), fisher, atol=1e-5)
    assert np.abs(weights - kernel(plain[1].params)).max() > 0.01


def test_si_matches_numpy_and_its_penalty_acts():
    def expected(weights, c, xi):
        importance, largest = 0 * weights, 0
        for batches in TASKS:
            anchor, path = weights, 0
            for batch in batches:
                gradient = per_example(weights, batch)[1].mean(axis=0)
                gradient += 2 * c * importance * (weights - anchor)
                largest, gradient = max(largest, np.abs(gradient).max()), gradient.clip(-1, 1)
                weights, path = weights - RATE * gradient, path + RATE * gradient**2
            importance = importance + path / ((weights - anchor) ** 2 + xi)
        assert largest > 1
        return weights, importance

    initial, state = train(si(SETUP, si_c=0.6, si_xi=0.4))
    weights, importance = expected(initial, 0.6, 0.4)
    np.testing.assert_allclose(kernel(state.params), weights, atol=1e-5)
    np.testing.assert_allclose(kernel(state.memory["importance"]), importance, atol=1e-5)
    assert np.abs(weights - expected(initial, 0, 0.4)[0]).max() > 0.01


def test_er_with_a_buffer_larger_than_all_tasks_replays_each_past_image_once():
    weights, state = train(er(SETUP, buffer_size=64, replay_batch_size=100))
    batches = [batch for task in TASKS for batch in task]
    for count in range(1, len(batches) + 1):
        weights = weights - RATE * per_example(weights, *batches[:count])[1].mean(axis=0)
    np.testing.assert_allclose(kernel(state.params), weights, atol=1e-5)
    assert state.memory["buffer"].offered == 30


def test_the_cost_of_replay_cannot_grow_with_the_tasks():
    method = er(SETUP, buffer_size=5, replay_batch_size=3)
    _, state = train(method)
    assert state.memory["buffer"].offered == 30

    def shapes(tree):
        return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree)

    assert shapes(state) == shapes(jax.eval_shape(method.init, KEY))
    assert method.stages(99) == method.stages(0)
