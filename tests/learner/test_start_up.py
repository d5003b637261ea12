"""What spares `predict` its waits."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from cljax.models.resnet import ResNet
from cljax.models.vit import ViT


def test_a_model_needs_none_of_the_libraries_that_only_training_does():
    script = "import sys, cljax.cli, cljax.learner.model; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "cljax.training.programs" in loaded
    assert not {"orbax.checkpoint", "tensorboardX", "scipy.special"} & {*loaded}


@pytest.mark.parametrize(
    "backbone",
    [
        ResNet((1, 1, 1), 4, padded_shortcuts=True),
        ResNet((1, 1), 4, bottleneck=True),
        ViT(12, 1, 3, 8, 4, 2),
    ],
)
def test_a_backbone_states_the_size_of_its_features(backbone):
    inputs = jax.random.key(0), jnp.zeros((1, 8, 8, 3)), None, False
    features, _ = jax.eval_shape(lambda: backbone.init_with_output(*inputs))
    assert features.shape == (1, backbone.feature_size)
