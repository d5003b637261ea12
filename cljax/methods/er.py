"""Experience replay (Ratcliff, 1990; Riemer et al., 2019)."""

from cljax.steps.replay import replay_rule
from cljax.steps.setup import Setup
from cljax.steps.supervised import Supervised, supervised


def er(
    setup: Setup, buffer_size: int = 200, replay_batch_size: int = 32, buffer_update: str = "step"
) -> Supervised:
    """Trains on one mean loss over the batch and a batch from a reservoir of past images."""
    return supervised(setup, replay_rule(setup, buffer_size, replay_batch_size, buffer_update))
