"""The two bounds: no protection against forgetting, and no need for any."""

from cljax.steps.setup import Setup
from cljax.steps.supervised import Rule, Supervised, supervised


def sgd(setup: Setup) -> Supervised:
    """Trains on each task in turn."""
    return supervised(setup, Rule())


def joint(setup: Setup) -> Supervised:
    """Trains once, on all tasks shuffled together."""
    return sgd(setup).replace(pools_tasks=True)
