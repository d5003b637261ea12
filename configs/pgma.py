"""PGMA.

    python -m cljax.main --config configs/pgma.py[:BENCHMARK]

The settings that matter most, as they are on the bundled sample (five tasks of two digits):

    --config.train.epochs=5
    --config.train.learning_rate=0.001
    --config.method.layer_weight=0.05
    --config.method.code_size=32
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("pgma", benchmark)
