"""What a method is built from."""

import dataclasses

import jax
import jax.numpy as jnp

from cljax.core import PyTree, Replaceable, State
from cljax.data.augment import crop_and_flip, to_float
from cljax.errors import UserError
from cljax.models.network import Network, eval_forward, init_network


@dataclasses.dataclass(frozen=True)
class Setup(Replaceable):
    """The network, the shape of the problem and the training budget.

    Attributes:
      network: a backbone with a head named `class`.
      image_shape: (H, W, C).
      num_classes: over all tasks.
      epochs: the budget for each task.
      learning_rate: of the supervised stage.
      augment: whether supervised training crops and flips its images.
      has_boundaries: false for a stream, which is seen once and in its own order.
      is_class_incremental: whether tasks bring new classes, rather than new looks of the same.
      is_pretrained: whether the backbone starts from trained weights.
      backbone_weights: those `params` and `batch_stats`, while the first state is being made.
    """

    network: Network
    image_shape: tuple[int, int, int]
    num_classes: int
    epochs: float = 1.0
    learning_rate: float = 0.1
    augment: bool = False
    has_boundaries: bool = True
    is_class_incremental: bool = True
    is_pretrained: bool = False
    backbone_weights: PyTree = None

    def empty_state(self) -> State:
        """Returns a state with no parameters, no optimiser state and no memory."""
        no_classes = jnp.zeros(self.num_classes, bool)
        return State({}, {}, {}, {}, jnp.zeros((), jnp.int32), no_classes, no_classes)

    def new_state(self, key: jax.Array) -> State:
        """Returns `empty_state` with the network as it is before the first task."""
        params, batch_stats = init_network(self.network, key, self.image_shape)
        if (weights := self.backbone_weights) is not None:
            own = {"params": params.get("backbone"), "batch_stats": batch_stats.get("backbone")}
            if jax.tree.map(jnp.shape, weights) != jax.tree.map(jnp.shape, own):
                raise UserError(
                    "The starting weights do not fit the backbone. Give model.init_from a run with "
                    "the same model fields and channels, or model.pretrained a config.json and "
                    "weights of one model."
                )
            params = params | {"backbone": weights["params"]}
            if weights["batch_stats"]:
                batch_stats = batch_stats | {"backbone": weights["batch_stats"]}
        return self.empty_state().replace(params=params, batch_stats=batch_stats)

    def training_inputs(self, images: jax.Array, key: jax.Array) -> jax.Array:
        """Maps uint8 images to floats in [0, 1], augmented if the setup asks for it."""
        return to_float(crop_and_flip(images, key) if self.augment else images)

    def predict(self, state: State, images: jax.Array) -> jax.Array:
        """Maps uint8 images to the class head's logits."""
        inputs = to_float(images)
        return eval_forward(self.network, state.params, state.batch_stats, inputs)["class"]

    def require_boundaries(self, method: str) -> None:
        if not self.has_boundaries:
            raise UserError(
                f"{method} needs task boundaries, and this scenario is one stream without any. "
                "Use er, or another benchmark."
            )

    def require_new_classes(self, method: str) -> None:
        self.require_boundaries(method)
        if not self.is_class_incremental:
            raise UserError(
                f"{method} keeps one mean for each class, learned in one task, but here every task "
                "has the same classes. Use a Class-IL benchmark, such as split_mnist."
            )

    def require_square(self, method: str) -> None:
        height, width, _ = self.image_shape
        if height != width:
            raise UserError(
                f"{method} turns images by 90°, so they must be square, not {width}×{height}. "
                "Set data.image_size."
            )
