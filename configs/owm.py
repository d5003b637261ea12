"""Orthogonal weight modification.

    python -m cljax.main --config configs/owm.py[:BENCHMARK]

docs/results.md has its accuracy and time on the bundled sample and on the benchmarks. The settings
that matter most, as they are on the sample:

    --config.train.epochs=3
    --config.train.learning_rate=0.02
    --config.method.smoothing=False
    --config.method.momentum=0.9
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("owm", benchmark)
