"""One module per method: a function from a `Setup`, or from a base method, to a `Method`."""

from cljax.methods.setup import Setup
from cljax.methods.supervised import Forward, Rule, Supervised, supervised

__all__ = ["Forward", "Rule", "Setup", "Supervised", "supervised"]
