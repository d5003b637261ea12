"""DualNet.

    python -m cljax.main --config configs/dualnet.py[:BENCHMARK]

The settings that matter most, as they are on the bundled sample (five rotations):

    --config.train.epochs=5
    --config.train.learning_rate=0.03
    --config.method.buffer_size=200
    --config.method.slow_rounds=1
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("dualnet", benchmark)
