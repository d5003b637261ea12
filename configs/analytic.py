"""A closed-form head on fixed features.

    python -m cljax.main --config configs/analytic.py[:BENCHMARK]

docs/configs.md lists the fields, and docs/results.md the accuracies and times to expect.
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("analytic", benchmark)
