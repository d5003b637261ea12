"""Online elastic weight consolidation (Schwarz et al., 2018)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from typing import Annotated, Literal
from cljax.backends.keys import fast_key, split
from cljax.config.benchmarks import CONVNET, DISJOINT_MNIST, DOMAIN_IL, MNIST, NARROW, PHOTOS, RIVAL_RATES
from cljax.config.declaring import AuxiliaryLoss, BatchSize, BufferSize, BufferUpdate, ContrastiveLoss, Count, Fraction, Positive, Rates, Share, Weight, between, declare
from cljax.steps.optimizer import Optimizer
from cljax.core import Batch, Metrics, PyTree, Stage, State
from cljax.data.augment import to_float
from cljax.steps.fisher import fisher_rule
from cljax.models.network import eval_forward
from cljax.objectives import quadratic_penalty
from cljax.steps.setup import Setup
from cljax.steps.supervised import Rule, Supervised, supervised


@declare("oEWC", "online elastic weight consolidation", rates=RIVAL_RATES)
def oewc(setup: Setup, ewc_lambda: Weight = 0.7, ewc_decay: Share = 1.0) -> Supervised:
    """Adds λ·Σ F·(θ − θ*)² to the loss.

    After a task, θ* ← θ and F ← decay·F + mean_x p(y|x)·(∇ log p(y|x))².
    """
    setup.require_boundaries("oEWC")

    def merge(state: State, newest: PyTree) -> tuple[PyTree, PyTree]:
        fisher = optax.tree.add_scale(newest, ewc_decay, state.memory["fisher"])
        return setup.trained(state.params), fisher

    return supervised(setup, fisher_rule(setup, ewc_lambda, merge))
