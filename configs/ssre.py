"""SSRE.

    python -m cljax.main --config configs/ssre.py[:BENCHMARK]

The settings that matter most, as they are on the bundled sample (five tasks of two digits):

    --config.train.epochs=5
    --config.train.learning_rate=0.001
    --config.method.prototype_weight=10.0
    --config.method.distillation_weight=1.0
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("ssre", benchmark)
