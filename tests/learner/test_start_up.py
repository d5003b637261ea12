"""What spares `predict` its waits."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from cljax.models.resnet import ResNet
from cljax.models.vit import ViT


def test_using_and_correcting_a_model_needs_no_jax(shop):
    script = (
        "import sys, cljax.cli; model = cljax.load('model'); photos = sys.argv[1];"
        "model.predict(photos, unknown=True); print(*sys.modules);"
        "model.learn(photos).relabel('x', photos).forget('x').undo().audit(); print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, shop / "test"], text=True)
    predicting, changing = (set(line.split()) for line in output.splitlines())
    assert "onnxruntime" in predicting and "scipy" not in predicting
    assert not {"jax", "onnx", "orbax"} & changing


@pytest.mark.parametrize(
    "backbone",
    [
        ResNet((1, 1, 1), 4, padded_shortcuts=True),
        ResNet((1, 1), 4, bottleneck=True),
        ViT(12, 1, 3, 8, 4, 2),
        ViT(12, 1, 3, 8, 4, 2, pools_patches=True),
    ],
)
def test_a_backbone_states_the_size_of_its_features(backbone):
    inputs = jax.random.key(0), jnp.zeros((1, 8, 8, 3)), None, False
    features, _ = jax.eval_shape(lambda: backbone.init_with_output(*inputs))
    assert features.shape == (1, backbone.feature_size)
