"""MIR.

    python -m cljax.main --config configs/mir.py[:BENCHMARK]

On the bundled sample (five rotations) it ends at 73.7% with seed 0, in under a minute on one core
of an Intel Xeon. The settings that matter most, as they are on the sample:

    --config.train.learning_rate=0.2
    --config.method.buffer_size=200
    --config.method.replay_batch_size=128
    --config.method.candidates=640
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("mir", benchmark)
