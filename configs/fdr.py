"""FDR.

    python -m cljax.main --config configs/fdr.py[:BENCHMARK]

The settings that matter most, as they are on the bundled sample (five rotations):

    --config.train.epochs=5
    --config.train.learning_rate=0.1
    --config.method.buffer_size=200
    --config.method.distance_weight=1.0
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("fdr", benchmark)
