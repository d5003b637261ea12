"""Dark experience replay, DER and DER++ (Buzzega et al., 2020)."""

import jax
import jax.numpy as jnp

from cljax.core import State
from cljax.objectives import cross_entropy, masked_mean
from cljax.steps.replay import replay_rule
from cljax.steps.setup import Setup
from cljax.steps.supervised import Forward, Replay, Supervised, supervised


def der(
    setup: Setup, buffer_size: int = 200, replay_batch_size: int = 32, logit_weight: float = 1.0
) -> Supervised:
    """CE(batch) + α·mean (z′ − h(x′))², with z′ the logits that x′ had when it was stored."""
    return derpp(setup, buffer_size, replay_batch_size, logit_weight, label_weight=0.0)


def derpp(
    setup: Setup,
    buffer_size: int = 200,
    replay_batch_size: int = 32,
    logit_weight: float = 1.0,
    label_weight: float = 0.5,
) -> Supervised:
    """DER's loss + β·CE(a second replay batch), with α `logit_weight` and β `label_weight`."""
    rule = replay_rule(
        setup,
        buffer_size,
        replay_batch_size,
        blank_row=lambda: {"logits": jnp.zeros(setup.num_classes)},
        columns_of=lambda forward: {"logits": forward.outputs["class"][: forward.batch_size]},
    )
    drawn = min(replay_batch_size, buffer_size)

    def replay(state: State, key: jax.Array) -> Replay:
        keys = jax.random.split(key, 2 if label_weight else 1)
        draws = [state.memory["buffer"].sample(drawn, each) for each in keys]
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *draws)

    def class_loss(state: State, forward: Forward) -> jax.Array:
        logits, labels, mask = forward.outputs["class"], forward.labels, forward.mask
        first = slice(forward.batch_size, forward.batch_size + drawn)
        squares = jnp.square(logits[first] - forward.replayed["logits"][:drawn]).mean(axis=1)
        is_second = jnp.arange(len(mask)) >= first.stop
        return (
            cross_entropy(logits, labels, forward.current)
            + logit_weight * masked_mean(squares, mask[first])
            + label_weight * cross_entropy(logits, labels, mask & is_second)
        )

    return supervised(setup, rule.replace(replay=replay, class_loss=class_loss))
