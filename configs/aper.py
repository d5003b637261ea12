"""APER: adapters on the first task, then class means.

    python -m cljax.main --config configs/aper.py:cifar100_vit_small

That downloads ViT-tiny and takes minutes on one CPU core; `cljax list` has the accuracy to expect.
The settings that matter most, as they are there:

    --config.train.epochs=3
    --config.train.learning_rate=0.01
    --config.method.adapter_width=64
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("aper", benchmark)
