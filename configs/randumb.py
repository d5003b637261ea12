"""RanDumb.

    python -m cljax.main --config configs/randumb.py[:BENCHMARK]

On the bundled sample (five tasks of two digits) it ends at 91.0% with seed 0, in under a minute on
one core of an Intel Xeon. The settings that matter most, as they are on the sample:

    --config.method.features=1000
    --config.method.mirror=False
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("randumb", benchmark)
