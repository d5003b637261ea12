"""Learning without forgetting.

    python -m cljax.main --config configs/lwf.py[:BENCHMARK]

On the bundled sample (five rotations) it ends at 68.3% with seed 0, in well under a minute on one
core of an AMD EPYC. The settings that matter most, as they are on the sample:

    --config.train.epochs=5
    --config.train.learning_rate=0.1
    --config.method.distillation_weight=1.0
    --config.method.distillation_temperature=2.0
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("lwf", benchmark)
