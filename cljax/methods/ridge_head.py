"""A ridge head that takes the place of the dense layers of OWM's network."""

import jax

from cljax.core import Method, State
from cljax.models.taps import tap_layers
from cljax.steps.closed_form import ClosedForm, closed_form
from cljax.steps.features import signed_power

# The candidates for λ, as multiples of the Gram matrix's mean diagonal.
_RIDGES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
# The feature vectors that are held out to choose λ, in all classes together.
_HELD_OUT = 300


def with_ridge_head(method: Method) -> ClosedForm:
    """Trains with `method` in the first task only, and then fits a ridge head to all tasks.

    The head reads the square root of the first dense layer's input. OWM's convolutions barely move
    after the first task, because their projectors have closed, so freezing them loses nothing. The
    projectors are dropped when the second task begins.
    """

    def embed(state: State, images: jax.Array, cached: jax.Array | None = None) -> jax.Array:
        _, inputs, _ = tap_layers(lambda: method.predict(state, images))
        features = next(each for each in inputs.values() if each.ndim == 2)
        return signed_power(features.astype("float32"), 0.5)

    def drop_projectors(state: State, task: int, key: jax.Array) -> State:
        memory = {name: value for name, value in state.memory.items() if name != "projectors"}
        return state.replace(memory=memory, optimizers={})

    held_out_per_class = max(_HELD_OUT // method.setup.num_classes, 1)
    head = closed_form(
        method.setup,
        method.init,
        embed,
        method.stages(0),
        ("ridge",),
        _RIDGES,
        held_out_per_class,
        reads_features=False,
    )
    return head.replace(grow=drop_projectors)
