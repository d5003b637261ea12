"""SimCLR (Chen et al., 2020), to pretrain a backbone for `model.init_from`."""

import jax

from cljax.core import Batch, Method, Stage, State
from cljax.methods.adam import with_adam
from cljax.steps.contrastive import contrastive_step, with_projection_head
from cljax.steps.features import LinearClassifier, features_of
from cljax.steps.setup import Setup
from cljax.steps.supervised import Rule


def simclr(
    setup: Setup,
    temperature: float = 0.5,
    classifier_epochs: float = 2.0,
    classifier_learning_rate: float = 0.03,
) -> Method:
    """Trains on all tasks at once without labels, with Adam. A linear probe gives the score."""
    setup = with_projection_head(setup)
    classifier = LinearClassifier(setup, classifier_learning_rate)

    def examples(state: State, batch: Batch, key: jax.Array) -> tuple[jax.Array, ...]:
        return features_of(setup, state, batch.images), batch.labels, 1.0 * batch.mask

    step = contrastive_step(setup, Rule(), setup.learning_rate, temperature, use_labels=False)
    stages = Stage("contrastive", setup.epochs, step), classifier.stage(classifier_epochs, examples)
    return Method(
        init=lambda key: classifier.reset(with_adam(setup.new_state(key), "contrastive")),
        stages=lambda task: stages,
        predict=classifier.predict,
        pools_tasks=True,
    )
