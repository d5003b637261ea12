"""What methods keep between tasks: pytrees with pure updates."""

from cljax.memory.reservoir import Reservoir

__all__ = ["Reservoir"]
