"""Experience replay with an asymmetric cross-entropy (Caccia et al., 2022)."""

import jax
import jax.numpy as jnp

from cljax.config.benchmarks import RIVAL_RATES
from cljax.config.declaring import BatchSize, BufferSize, declare
from cljax.core import State
from cljax.objectives.classification import cross_entropy, restrict
from cljax.steps.replay import replay_rule
from cljax.steps.setup import Setup
from cljax.steps.supervised import Forward, Supervised, supervised


@declare("ER-ACE", "replay with an asymmetric cross-entropy", rates=RIVAL_RATES)
def er_ace(
    setup: Setup, buffer_size: BufferSize = 200, replay_batch_size: BatchSize = 32
) -> Supervised:
    """CE(batch, among its own classes) + CE(replay, among all classes seen).

    New images then never push down the logit of an absent class.
    """

    def class_loss(state: State, forward: Forward) -> jax.Array:
        logits, labels, current = forward.outputs["class"], forward.labels, forward.current
        is_label = labels[:, None] == jnp.arange(setup.num_classes)
        present = (is_label & current[:, None]).any(axis=0)
        incoming = cross_entropy(restrict(logits, present), labels, current)
        replayed = forward.mask & ~current
        return incoming + cross_entropy(restrict(logits, state.seen_classes), labels, replayed)

    rule = replay_rule(setup, buffer_size, replay_batch_size)
    return supervised(setup, rule.replace(class_loss=class_loss))
