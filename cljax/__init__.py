"""Continual learning for image classifiers, in JAX and Flax.

Importing this package does not import JAX, so that the command line starts at once.
"""

from cljax.analysis import analyze
from cljax.api import learn, load, report, train
from cljax.config import load_config, make_config
from cljax.errors import UserError

__version__ = "0.1.0"
__all__ = ["UserError", "analyze", "learn", "load", "load_config", "make_config", "report", "train"]
