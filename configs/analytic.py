"""A closed-form head on fixed features.

    python -m cljax.main --config configs/analytic.py[:BENCHMARK]

On the bundled sample (five tasks of two digits) it ends at 97.0% with seed 0, in well under a
minute on one core of an AMD EPYC. The settings that matter most, as they are on the sample:

    --config.method.filters=64
    --config.method.held_out_per_class=25
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("analytic", benchmark)
