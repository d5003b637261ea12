import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

from cljax.models.heads import LinearHead
from cljax.models.mlp import MLP
from cljax.models.network import Network, eval_forward, init_network
from cljax.steps.fisher import fisher_sum


class TinyConv(nn.Module):
    """Has each kind of parameter that the dense layers' shortcut does not serve."""

    @nn.compact
    def __call__(self, images, mask, train):
        maps = nn.BatchNorm(not train)(nn.Conv(3, (3, 3))(images))
        return nn.Dense(2)(nn.relu(maps)).reshape(len(images), -1)


@pytest.mark.parametrize("backbone", [MLP((6, 5)), TinyConv()], ids=["mlp", "conv"])
def test_fisher_squares_each_examples_own_gradient(backbone):
    network, random = Network(backbone, {"class": LinearHead(3)}), np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: init_network(network, jax.random.key(0), (4, 4, 1)))
    params, stats = jax.tree.map(lambda x: random.normal(0, 0.4, x.shape).astype("f4"), shapes)
    stats = jax.tree.map(np.exp, stats)
    images, labels = random.random((11, 4, 4, 1), np.float32), random.integers(0, 3, 11)
    mask = np.arange(11) % 5 != 4

    def logits_of(params, images):
        return eval_forward(network, params, stats, images)["class"]

    @jax.jit
    @jax.value_and_grad
    def log_likelihood(params, image, label):
        return jax.nn.log_softmax(logits_of(params, image[None]))[0, label]

    terms = []
    for image, label in zip(images[mask], labels[mask], strict=True):
        value, gradient = log_likelihood(params, image, label)
        terms.append(jax.tree.map(lambda g, v=value: np.exp(v) * np.square(g), gradient))
    expected = jax.tree.map(lambda *parts: np.sum(parts, axis=0), *terms)

    actual = jax.jit(fisher_sum, static_argnums=0)(logits_of, params, images, labels, mask)
    assert all(leaf.any() for leaf in jax.tree.leaves(expected))
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-7)
