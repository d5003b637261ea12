"""SimCLR pretraining, for model.init_from.

    python -m cljax.main --config configs/simclr.py[:BENCHMARK]

docs/configs.md lists the fields, and docs/results.md the accuracies and times to expect.
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("simclr", benchmark)
