"""FeCAM: a covariance for each class, on a frozen ViT.

    python -m cljax.main --config configs/fecam.py:cifar100_vit_small

That downloads ViT-tiny and takes minutes on one CPU core; `cljax list` has the accuracy to expect.
The settings that matter most, as they are there:

    --config.method.diagonal=1.0
    --config.method.power=1.0
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("fecam", benchmark)
