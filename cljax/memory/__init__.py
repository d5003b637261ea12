"""What methods keep between tasks: pytrees with pure updates."""

from cljax.compat import moved_names
from cljax.memory.projector import Projector
from cljax.memory.reservoir import Reservoir

__getattr__ = moved_names(__name__)
__all__ = ["Projector", "Reservoir", "orthogonal_projection", "with_mean_inputs"]
