"""Builds the network that `config.model` describes."""

import flax.linen as nn
import jax.numpy as jnp
from ml_collections import ConfigDict

from cljax.data.tasks import DataSpec
from cljax.models.convnet import ConvNet, xavier_normal
from cljax.models.heads import LinearHead
from cljax.models.layers import fan_in_uniform
from cljax.models.mlp import MLP
from cljax.models.network import Network
from cljax.models.pretrained import pretrained_backbone
from cljax.models.resnet import ResNet


def build_network(model: ConfigDict, spec: DataSpec) -> Network:
    """Returns the backbone with a class head. Methods add the other heads that they need."""
    backbone: nn.Module
    if spec.pretrained_architecture:
        backbone, head_init = pretrained_backbone(spec.pretrained_architecture), fan_in_uniform
    elif model.name == "mlp":
        backbone, head_init = MLP(model.hidden, model.use_bias), nn.initializers.xavier_uniform()
    elif model.name == "convnet":
        backbone = ConvNet(
            model.channels, model.hidden, model.kernel_size, model.dropout, model.use_bias
        )
        head_init = xavier_normal
    else:
        backbone, head_init = ResNet(width=model.width), fan_in_uniform
    heads: dict[str, nn.Module] = {"class": LinearHead(spec.num_classes, model.use_bias, head_init)}
    standardize = model.standardize or spec.pretrained_architecture
    mean, std = (spec.mean, spec.std) if standardize else ((0.0,), (1.0,))
    return Network(backbone, heads, mean, std, jnp.dtype(model.dtype))
