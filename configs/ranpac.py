"""RanPAC: adapters on the first task, then a ridge on random features.

    python -m cljax.main --config configs/ranpac.py:cifar100_vit_small

That downloads ViT-tiny and takes minutes on one CPU core; `cljax list` has the accuracy to expect.
The settings that matter most, as they are there:

    --config.method.features=2000
    --config.method.adapter_width=64
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("ranpac", benchmark)
