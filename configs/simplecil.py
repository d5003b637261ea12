"""SimpleCIL: class means on a frozen ViT.

    python -m cljax.main --config configs/simplecil.py:cifar100_vit_small

That downloads ViT-tiny and takes minutes on one CPU core; `cljax list` has the accuracy to expect.
The settings that matter most, as they are there:

    --config.model.input_size=96
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("simplecil", benchmark)
