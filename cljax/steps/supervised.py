"""One SGD step on a class loss, with the places where continual-learning methods differ.

A method of this family is a `Rule`. Because the rule is data, a wrapper such as TARC can run the
same rule inside a step of its own.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cljax.core import Batch, Method, Metrics, PyTree, Replaceable, Stage, State, Step, unchanged
from cljax.models.network import Outputs, train_forward
from cljax.objectives import cross_entropy, masked_mean
from cljax.steps.setup import Setup
from cljax.steps.sharding import shard_rows

# Rows from a buffer, a dict with at least `images` and `labels`, and their mask.
Replay = tuple[dict[str, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Forward:
    """One forward pass over the batch's B rows, followed by the replayed ones.

    Attributes:
      batch: the current batch, unaugmented.
      replayed: what `Rule.replay` drew, if anything.
      inputs: float [N, H, W, C], the images as the network saw them.
      outputs: by head; `class` has the logits and `features` the backbone's output.
      labels: [N].
      mask: [N].
      params: those that the pass used, for a loss that makes further passes.
      batch_stats: likewise.
    """

    batch: Batch
    replayed: dict[str, jax.Array]
    inputs: jax.Array
    outputs: Outputs
    labels: jax.Array
    mask: jax.Array
    params: PyTree
    batch_stats: PyTree

    @property
    def batch_size(self) -> int:
        return len(self.batch.mask)

    @property
    def current(self) -> jax.Array:
        """bool [N], the real rows that come from the batch."""
        return self.mask & (jnp.arange(len(self.mask)) < self.batch_size)


def mean_cross_entropy(state: State, forward: Forward) -> jax.Array:
    return cross_entropy(forward.outputs["class"], forward.labels, forward.mask)


@dataclasses.dataclass(frozen=True)
class Rule(Replaceable):
    """How a method departs from plain SGD. Every field is optional, and pure.

    Attributes:
      init_memory: `params -> state.memory`.
      replay: `(state, key) -> (rows, mask)`, to train on beside the batch.
      class_loss: `(state, forward) -> loss`.
      penalty: `(state, params) -> loss`.
      adjust_gradients: `(state, gradients, key) -> gradients`.
      after_step: `(state, forward, gradients, key) -> state`, after the parameters have moved.
      closing_stages: further passes over the task, after training.
      end_task: `state -> state`.
    """

    init_memory: Callable[[PyTree], dict[str, PyTree]] = lambda params: {}
    replay: Callable[[State, jax.Array], Replay] | None = None
    class_loss: Callable[[State, Forward], jax.Array] = mean_cross_entropy
    penalty: Callable[[State, PyTree], jax.Array] | None = None
    adjust_gradients: Callable[[State, PyTree, jax.Array], PyTree] | None = None
    after_step: Callable[[State, Forward, PyTree, jax.Array], State] | None = None
    closing_stages: tuple[Stage, ...] = ()
    end_task: Callable[[State], State] = unchanged


@dataclasses.dataclass(frozen=True)
class Auxiliary:
    """A second objective on the same forward pass.

    Attributes:
      heads: the further heads that it reads.
      transform: `(inputs, key) -> (inputs, targets)`.
      combine: `(class loss, forward, targets) -> loss`.
    """

    heads: tuple[str, ...] = ()
    transform: Callable[[jax.Array, jax.Array], tuple[jax.Array, Any]] = lambda x, key: (x, None)
    combine: Callable[[jax.Array, Forward, Any], jax.Array] = lambda loss, forward, targets: loss


@dataclasses.dataclass(frozen=True, kw_only=True)
class Supervised(Method):
    """A method that remembers what it was built from, so that it can be wrapped."""

    setup: Setup
    rule: Rule


def with_replay(
    rule: Rule, state: State, batch: Batch, key: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, dict[str, jax.Array]]:
    """Returns the images, labels and mask of the batch and its replay, and the replayed rows."""
    if rule.replay is None:
        return batch.images, batch.labels, batch.mask, {}
    rows, mask = rule.replay(state, key)
    pairs = (batch.images, rows["images"]), (batch.labels, rows["labels"]), (batch.mask, mask)
    images, labels, mask = shard_rows([jnp.concatenate(pair) for pair in pairs])
    return images, labels, mask, rows


def supervised_step(setup: Setup, rule: Rule, auxiliary: Auxiliary | None = None) -> Step:
    """Returns the step θ ← θ − rate·∇(class loss + penalty), as `rule` fills it in."""
    auxiliary = auxiliary or Auxiliary()
    heads = ("class", *auxiliary.heads)

    def step(state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        replay_key, augment_key, auxiliary_key, dropout_key, adjust_key, after_key = (
            jax.random.split(key, 6)
        )
        images, labels, mask, replayed = with_replay(rule, state, batch, replay_key)
        inputs, targets = auxiliary.transform(
            setup.training_inputs(images, augment_key), auxiliary_key
        )

        before = state

        def forward_of(params: PyTree, outputs: Outputs) -> Forward:
            return Forward(
                batch, replayed, inputs, outputs, labels, mask, params, before.batch_stats
            )

        def loss_of(params: PyTree) -> tuple[jax.Array, tuple[Outputs, PyTree, Metrics]]:
            outputs, batch_stats = train_forward(
                setup.network, params, state.batch_stats, inputs, mask, dropout_key, heads
            )
            forward = forward_of(params, outputs)
            loss = auxiliary.combine(rule.class_loss(state, forward), forward, targets)
            metrics = {"accuracy": 100 * masked_mean(outputs["class"].argmax(-1) == labels, mask)}
            if rule.penalty is not None:
                metrics["penalty"] = rule.penalty(state, params)
                loss += metrics["penalty"]
            return loss, (outputs, batch_stats, metrics | {"loss": loss})

        gradients, (outputs, batch_stats, metrics) = jax.grad(loss_of, has_aux=True)(state.params)
        if rule.adjust_gradients is not None:
            gradients = rule.adjust_gradients(state, gradients, adjust_key)
        params = optax.tree.add_scale(state.params, -setup.learning_rate, gradients)
        state = state.replace(params=params, batch_stats=batch_stats)
        if rule.after_step is not None:
            state = rule.after_step(state, forward_of(before.params, outputs), gradients, after_key)
        return state, metrics

    return step


def supervised(setup: Setup, rule: Rule) -> Supervised:
    """Returns the method that trains with `rule` for the setup's epochs on each task."""
    stages = (Stage("supervised", setup.epochs, supervised_step(setup, rule)), *rule.closing_stages)

    def init(key: jax.Array) -> State:
        state = setup.new_state(key)
        return state.with_memory(**rule.init_memory(state.params))

    return Supervised(
        init=init,
        stages=lambda task: stages,
        predict=setup.predict,
        end_task=rule.end_task,
        setup=setup,
        rule=rule,
    )
