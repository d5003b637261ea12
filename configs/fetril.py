"""FeTrIL.

    python -m cljax.main --config configs/fetril.py[:BENCHMARK]

docs/configs.md lists the fields, and docs/results.md the accuracies and times to expect.
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("fetril", benchmark)
