"""TARC+, cljax's own composition.

    python -m cljax.main --config configs/tarc_plus.py[:BENCHMARK]

On the bundled sample (five rotations) it ends at 85.2% with seed 0, in well under a minute on one
core of an AMD EPYC. The settings that matter most, as they are on the sample:

    --config.train.epochs=5
    --config.train.learning_rate=0.2
    --config.method.base=er
    --config.method.buffer_size=200
    --config.method.average_power=4.0
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("tarc_plus", benchmark)
