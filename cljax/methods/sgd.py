"""The two bounds: no protection against forgetting, and no need for any."""

from typing import Annotated, Literal
from cljax.backends.keys import fast_key, split
from cljax.config.benchmarks import CONVNET, DISJOINT_MNIST, DOMAIN_IL, MNIST, NARROW, PHOTOS, RIVAL_RATES
from cljax.config.declaring import AuxiliaryLoss, BatchSize, BufferSize, BufferUpdate, ContrastiveLoss, Count, Fraction, Positive, Rates, Share, Weight, between, declare
from cljax.steps.optimizer import Optimizer
from cljax.steps.setup import Setup
from cljax.steps.supervised import Rule, Supervised, supervised

_RATES = {"mnist360": 0.1, ("split_mnist", "stl10", "tiny_imagenet"): 0.03}


@declare("SGD", "plain training, task after task: the lower bound", rates=_RATES)
def sgd(setup: Setup) -> Supervised:
    """Trains on each task in turn."""
    return supervised(setup, Rule())


@declare("Joint", "all tasks at once: the upper bound", rates=_RATES)
def joint(setup: Setup) -> Supervised:
    """Trains once, on all tasks shuffled together."""
    return sgd(setup).replace(pools_tasks=True)
