"""How much an image is like those of some learned class, from 0 to 1."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from cljax.backends.precision import dot
from cljax.core import Method, State
from cljax.errors import UserError
from cljax.memory.class_statistics import ClassStatistics
from cljax.memory.held_out import HeldOut
from cljax.memory.linear_heads import within_factor
from cljax.objectives.contrastive import unit_rows
from cljax.steps.closed_form import ClosedForm, logits_of

KEPT_SHARE = 0.95
_RIDGE = 0.1  # chosen on validation data, as was the form of the score
_USUAL_IMAGES, _MOST_ALLOWANCE = 3, 2  # keep a small or a muddled class near the others
_LEAST = 1e-6  # 0 is for blank and noise images alone
# A blank image varies by less, in levels of 255. In noise, neighbouring pixels correlate by less.
_LEAST_DEVIATION, _LEAST_CORRELATION = 2.0, 0.3


class Gauge(NamedTuple):
    """What `score` needs of the learned classes.

    Attributes:
      whitening: [D, D].
      directions: [K, D], the whitened class means at length 1.
      allowances: [K], the mean cosine of all classes' own images with their direction, over this
        class's. A class whose images vary much so expects less of a new one.
    """

    centre: jax.Array
    whitening: jax.Array
    directions: jax.Array
    allowances: jax.Array

    @classmethod
    def of(cls, statistics: ClassStatistics, held_out: HeldOut) -> "Gauge":
        present = (statistics.counts > 0)[:, None]
        # A single class would lie at the centre, and have no direction.
        centre = (statistics.means * present).sum(axis=0) / present.sum() * (present.sum() > 1)
        factor = within_factor(statistics, _RIDGE)
        whitening = solve_triangular(factor, jnp.eye(len(factor)), lower=True).T
        means = dot(statistics.means - centre, whitening)
        directions, is_filled = unit_rows(means) * present, held_out.priorities > 0
        rows = dot(held_out.features - centre, whitening)
        sums = ((unit_rows(rows) * directions[:, None]).sum(axis=2) * is_filled).sum(axis=1)
        usual = (sums.sum() / is_filled.sum().clip(1)).clip(_LEAST)
        own = (sums + _USUAL_IMAGES * usual) / (is_filled.sum(axis=1) + _USUAL_IMAGES)
        return cls(centre, whitening, directions, usual / own.clip(usual / _MOST_ALLOWANCE))

    def score(self, features: jax.Array) -> jax.Array:
        """a₁·(2·cos₁ − cos₂)/3 of the nearest two classes: near one, and nearer than to others."""
        rows = unit_rows(dot(features - self.centre, self.whitening))
        cosines = dot(rows, self.directions.T)
        is_present = jnp.abs(self.directions).sum(axis=1) > 0
        cosines = jnp.where(is_present, cosines, -1)
        best = cosines.max(axis=1)
        second = jnp.where(cosines < best[:, None], cosines, -1).max(axis=1)
        return (self.allowances[cosines.argmax(axis=1)] * (2 * best - second) / 3).clip(_LEAST, 1)


@jax.jit
def _gauge_and_scores(state: State) -> tuple[Gauge, jax.Array, jax.Array]:
    statistics, held_out = state.memory["statistics"].unpacked(), state.memory["held_out"]
    features, labels, mask = held_out.rows(statistics.counts)
    rest = statistics.add(features, labels, mask, sign=-1)
    return Gauge.of(statistics, held_out), Gauge.of(rest, held_out).score(features), mask


def measured(method: Method, state: State) -> tuple[Gauge | None, np.ndarray]:
    """Returns the gauge, and the held-out images' scores on one that was made without them."""
    if not isinstance(method, ClosedForm):
        return None, np.zeros(0)
    gauge, scores, mask = _gauge_and_scores(state)
    return gauge, np.asarray(scores)[np.asarray(mask)]


def threshold_for(held_out: np.ndarray, keep: float) -> float | None:
    """Returns the highest threshold that `keep` of the scores reach, if there are any."""
    if not 0 < keep <= 1:
        raise UserError(f"The share to keep is above 0 and at most 1, such as 0.95, not {keep}.")
    return float(np.quantile(held_out, 1 - keep, method="lower")) if len(held_out) else None


def calibrated(
    method: Method, state: State, keep: float | None, threshold: float | None
) -> tuple[Gauge | None, float]:
    """Returns the gauge, and the least familiarity of a known image."""
    if threshold is not None and keep is not None:
        raise UserError("The share to keep sets the threshold. Give --keep or --threshold.")
    if threshold is not None and not 0 < threshold <= 1:
        raise UserError(f"The threshold is above 0 and at most 1, not {threshold}.")
    gauge, held_out = measured(method, state)
    if not (least := threshold or threshold_for(held_out, KEPT_SHARE if keep is None else keep)):
        cause = "has one image of each class" if gauge else "has no closed-form head"
        raise UserError(
            f"The model {cause}, and so held no image out to set a threshold on.\n"
            "Give the least familiarity of a known image, such as --threshold 0.5."
        )
    return gauge, least


def has_content(images: jax.Array) -> jax.Array:
    """Returns, for uint8 images [B, H, W, C], whether each is neither blank nor noise."""
    pixels = images.astype(jnp.float32)
    pixels -= pixels.mean(axis=(1, 2), keepdims=True)
    variance = jnp.square(pixels).mean(axis=(1, 2, 3))
    down = (pixels[:, 1:] * pixels[:, :-1]).mean(axis=(1, 2, 3))
    across = (pixels[:, :, 1:] * pixels[:, :, :-1]).mean(axis=(1, 2, 3))
    is_smooth = jnp.maximum(down, across) > _LEAST_CORRELATION * variance
    return (variance > _LEAST_DEVIATION**2) & is_smooth


def judged(
    method: Method, state: State, images: jax.Array, gauge: Gauge | None
) -> tuple[jax.Array, jax.Array]:
    """Returns probabilities [B, classes] and familiarity [B]; with no gauge, the confidence."""
    if gauge is None:
        logits = method.logits(state, images)
    else:
        assert isinstance(method, ClosedForm)
        logits = logits_of(state, features := method.features(state, images))
    probabilities = jax.nn.softmax(jnp.where(state.seen_classes, logits, -1e30))
    scores = probabilities.max(axis=1) if gauge is None else gauge.score(features)
    return probabilities, jnp.where(has_content(images), scores, 0)
