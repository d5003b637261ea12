"""What a model says of decoded images. Each function has one program, for any number of them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from cljax.core import State
from cljax.data.examples import Examples
from cljax.errors import UserError
from cljax.learner.corrections import Version
from cljax.learner.familiarity import Gauge, judged
from cljax.methods.averaging import averaged
from cljax.steps.closed_form import ClosedForm
from cljax.steps.features import features_of
from cljax.training.devices import to_host
from cljax.training.encoding import steady_batch_size


def softmax(logits: np.ndarray) -> np.ndarray:
    """Over the rows of [N, K]. SciPy's takes longer to import than a photo takes to label."""
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def _over(version: Version, name: str, function: Callable[..., Any], *inputs: Any) -> np.ndarray:
    _, manifest, programs, state = version
    examples = Examples.from_arrays(inputs[0], np.zeros(len(inputs[0])))
    batch_size = steady_batch_size(programs.method.setup, manifest.config.run.eval_batch_size)
    return programs.over(name, function, state, examples, batch_size, *inputs[1:])


def probabilities(version: Version, pixels: np.ndarray) -> np.ndarray:
    """[N, learned classes]."""
    state = version.state
    logits = _over(version, "predict", version.programs.method.logits, pixels, state.task)
    return softmax(logits[:, to_host(state.seen_classes)])


def with_familiarity(version: Version, gauge: Gauge | None, pixels: np.ndarray) -> Any:
    """Returns `probabilities` and each image's familiarity [N]."""

    def both(state: State, images: jax.Array, gauge: Gauge | None) -> jax.Array:
        return jax.numpy.column_stack(judged(version.programs.method, state, images, gauge))

    rows = _over(version, "judge", both, pixels, gauge)
    return rows[:, :-1][:, to_host(version.state.seen_classes)], rows[:, -1]


def features(version: Version, pixels: np.ndarray) -> np.ndarray:
    """[N, D]: those that a closed-form head reads, or else the backbone's."""
    method = version.programs.method

    def of_backbone(state: State, images: jax.Array) -> jax.Array:
        return features_of(method.setup, averaged(state), images)

    if isinstance(method, ClosedForm):
        return _over(version, "embed", method.features, pixels)
    if "backbone" not in version.state.params:
        raise UserError(f"{version.manifest.config.method.name} has no backbone to embed with.")
    return _over(version, "embed", of_backbone, pixels)
