"""CODA-Prompt: components of prefixes on a frozen ViT.

    python -m cljax.main --config configs/coda_prompt.py:cifar100_vit_small

That downloads ViT-tiny and takes minutes on one CPU core; `cljax list` has the accuracy to expect.
The settings that matter most, as they are there:

    --config.train.epochs=3
    --config.method.task_components=10
    --config.method.prompt_length=4
"""

from ml_collections import ConfigDict

from cljax.config import make_config


def get_config(benchmark: str = "") -> ConfigDict:
    return make_config("coda_prompt", benchmark)
