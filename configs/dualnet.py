"""DualNet.

    python -m cljax.main --config configs/dualnet.py[:BENCHMARK]

On the bundled sample (five rotations) it ends at 79.1% with seed 0, in two minutes on two cores of
an AMD EPYC. The settings that matter most, as they are on the sample:

    --config.train.epochs=1
    --config.train.learning_rate=0.03
    --config.method.buffer_size=200
    --config.method.slow_rounds=1
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("dualnet", benchmark)
