"""S²C²IL: stochastic labels, then OWM with a smoothing curriculum.

    python -m cljax.main --config configs/s2c2il.py[:BENCHMARK]

docs/results.md has its accuracy and time on the bundled sample and on the benchmarks. The settings
that matter most, as they are on the sample:

    --config.train.epochs=5
    --config.train.learning_rate=0.03
    --config.method.pretext=sla
    --config.method.pretext_epochs=2.0
    --config.method.smoothing=True
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("s2c2il", benchmark)
