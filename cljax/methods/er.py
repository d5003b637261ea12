"""Experience replay (Ratcliff, 1990; Riemer et al., 2019)."""

from cljax.config.declaring import BatchSize, BufferSize, BufferUpdate, declare
from cljax.steps.replay import replay_rule
from cljax.steps.setup import Setup
from cljax.steps.supervised import Supervised, supervised


@declare("ER", "experience replay from a reservoir")
def er(
    setup: Setup,
    buffer_size: BufferSize = 200,
    replay_batch_size: BatchSize = 32,
    buffer_update: BufferUpdate = "step",
) -> Supervised:
    """Trains on one mean loss over the batch and a batch from a reservoir of past images."""
    return supervised(setup, replay_rule(setup, buffer_size, replay_batch_size, buffer_update))
