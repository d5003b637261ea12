"""TARC over ER, or over the method that method.base names.

    python -m cljax.main --config configs/tarc.py[:BENCHMARK]

docs/results.md has its accuracy and time on the bundled sample and on the benchmarks. The settings
that matter most, as they are on the sample:

    --config.train.epochs=5
    --config.train.learning_rate=0.2
    --config.method.base=er
    --config.method.buffer_size=200
    --config.method.gamma=0.2
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("tarc", benchmark)
