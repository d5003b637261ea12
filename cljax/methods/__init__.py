"""One module per method: a function from a `Setup`, or from a base method, to a `Method`."""

from cljax.steps.setup import Setup
from cljax.steps.supervised import Forward, Rule, Supervised, supervised

__all__ = ["Forward", "Rule", "Setup", "Supervised", "supervised"]
