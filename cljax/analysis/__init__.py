"""Analyses of a trained model, for any method. Importing this package does not import JAX.

Each module has its measurement as pure functions, and an `analyze` that applies them to a run.
"""

from cljax.analysis.catalog import ANALYSES
from cljax.analysis.runs import analyze

__all__ = ["ANALYSES", "analyze"]
