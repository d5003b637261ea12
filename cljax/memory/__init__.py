"""What methods keep between tasks: pytrees with pure updates.

Importing this package does not import JAX, because a taught model needs only the modules that run
on NumPy: `sums`, `solvers`, `folds`, `calibration` and `familiarity`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cljax.compat import moved_names

if TYPE_CHECKING:
    from cljax.memory.projector import Projector
    from cljax.memory.reservoir import Reservoir

__all__ = ["Projector", "Reservoir", "orthogonal_projection", "with_mean_inputs"]
_LAZY = {"Projector": "projector", "Reservoir": "reservoir"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    return moved_names(__name__)(name)
