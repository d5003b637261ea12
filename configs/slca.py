"""SLCA: a slowly trained ViT, with its head aligned after each task.

    python -m cljax.main --config configs/slca.py:cifar100_vit_small

That downloads ViT-tiny and takes minutes on one CPU core; `cljax list` has the accuracy to expect.
The settings that matter most, as they are there:

    --config.train.epochs=3
    --config.method.backbone_rate=0.01
    --config.method.alignment_epochs=5
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("slca", benchmark)
