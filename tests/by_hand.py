"""A network of one hidden layer in float64 NumPy, with gradients by finite differences."""

import flax.linen as nn
import jax
import numpy as np
from scipy.special import log_softmax, softmax
from support import make_batch

from cljax.methods import Setup
from cljax.models.heads import LinearHead
from cljax.models.mlp import MLP
from cljax.models.network import Network

RATE, KEY, SHAPE = 0.3, jax.random.key(0), (2, 2, 1)
NETWORK = Network(MLP((6,)), {"class": LinearHead(4)}, mean=(0.5,), std=(0.25,))
SETUP = Setup(NETWORK, SHAPE, 4, learning_rate=RATE)
OLD, NEW = [0, 1], [2, 3]


class OneConv(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.relu(nn.Conv(2, (3, 3), name="conv")(images)).reshape(len(images), -1)


CONV_SETUP = SETUP.replace(network=NETWORK.clone(backbone=OneConv()))


def conv(layer, maps):
    padded, (height, width) = np.pad(maps, [(0, 0), (1, 1), (1, 1), (0, 0)]), maps.shape[1:3]
    shifted = (
        padded[:, top : top + height, left : left + width] @ layer["kernel"][top, left]
        for top, left in np.ndindex(3, 3)
    )
    return sum(shifted) + layer.get("bias", 0)


def batch_of(seed, labels):
    """Six random images, of which those past `labels` are padding."""
    padded = np.array(labels + [0] * (6 - len(labels)), np.int32)
    return make_batch(seed, SHAPE, real=len(labels)).replace(labels=padded)


FIRST, SECOND = batch_of(1, [0, 1, 1, 0, 1]), batch_of(2, [2, 3, 3, 2, 2])


def real(batch):
    return batch.images[batch.mask], batch.labels[batch.mask]


def on_host(tree):
    return jax.tree.map(lambda leaf: np.array(leaf, np.float64), tree)


def dense(layer, inputs):
    return inputs @ layer["kernel"] + layer.get("bias", 0)


def features(params, images):
    inputs = (images.reshape(len(images), -1) / 255 - 0.5) / 0.25
    return np.maximum(dense(params["backbone"]["dense0"], inputs), 0)


def logits(params, images):
    return dense(params["heads_class"]["dense"], features(params, images))


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def cross_entropy(scores, labels, classes=(0, 1, 2, 3)):
    logs = log_softmax(scores[:, list(classes)], axis=1)
    return -np.mean([row[list(classes).index(y)] for row, y in zip(logs, labels, strict=True)])


def distillation(scores, past, classes, temperature=2.0):
    targets = softmax(past[:, classes] / temperature, axis=1)
    return -(targets * log_softmax(scores[:, classes] / temperature, axis=1)).sum(axis=1).mean()


def plain_loss(batch):
    images, labels = real(batch)
    return lambda params: cross_entropy(logits(params, images), labels)


def flat(tree):
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(on_host(tree))])


def gradient(loss, params):
    """Returns it flat, in the order of `flat`."""
    params, slopes = on_host(params), []
    for leaf in jax.tree.leaves(params):
        for index in np.ndindex(leaf.shape):
            leaf[index] += 1e-6
            above = loss(params)
            leaf[index] -= 2e-6
            slopes.append((above - loss(params)) / 2e-6)
            leaf[index] += 1e-6
    return np.array(slopes)


def assert_moved(before, after, direction):
    expected = flat(before.params) - RATE * direction
    np.testing.assert_allclose(flat(after.params), expected, atol=2e-5)


class Walk:
    """Takes a method through tasks as the loop does, with one step for each stage."""

    def __init__(self, method):
        self.method, self.state = method, jax.jit(method.init)(KEY)

    def enter(self, classes):
        own = np.isin(np.arange(4), classes)
        self.state = self.state.replace(
            task_classes=own, seen_classes=self.state.seen_classes | own
        )
        return self.state

    def next_task(self, classes):
        task = int(self.state.task) + 1
        self.state = self.enter(classes).replace(task=np.int32(task))
        if self.method.grow:
            self.state = jax.jit(self.method.grow, static_argnums=1)(self.state, task, KEY)
        return self.state

    def apply(self, hook):
        self.state = jax.jit(hook)(self.state, KEY)
        return self.state

    def end_task(self):
        self.state = jax.jit(self.method.end_task)(self.state)
        return self.state

    def step(self, batch, stage=0, task=0):
        step = self.method.stages(task)[stage].step
        self.state, self.metrics = jax.jit(step)(self.state, batch, KEY)
        return self.state

    def learn(self, batch, task=0):
        self.enter(real(batch)[1])
        for stage in range(len(self.method.stages(task))):
            self.step(batch, stage, task)
        return self.end_task()
