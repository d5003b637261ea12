"""Synaptic intelligence.

    python -m cljax.main --config configs/si.py[:BENCHMARK]

On the bundled sample (five rotations) it ends at 64.1% with seed 0, in well under a minute on one
core of an AMD EPYC. The settings that matter most, as they are on the sample:

    --config.train.epochs=5
    --config.train.learning_rate=0.1
    --config.method.si_c=1.0
    --config.method.si_xi=1.0
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("si", benchmark)
