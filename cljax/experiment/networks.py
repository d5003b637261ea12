"""Builds the network that `config.model` describes."""

import inspect
from typing import Any

import jax.numpy as jnp
from ml_collections import ConfigDict

from cljax.config.catalog import is_users_own
from cljax.data.tasks import DataSpec
from cljax.errors import UserError, first_line
from cljax.io.plugins import import_object
from cljax.models.convnet import ConvNet
from cljax.models.mlp import MLP
from cljax.models.network import Network, classifier
from cljax.models.pretrained import pretrained_backbone
from cljax.models.resnet import ResNet


def build_network(model: ConfigDict, spec: DataSpec, seed: int = 0) -> Network:
    """Returns the backbone with a class head. `seed` is for an NNX module's first weights."""
    backbone: Any
    if spec.pretrained_architecture:
        backbone = pretrained_backbone(spec.pretrained_architecture)
    elif is_users_own(model.name):
        backbone = _users_module(model.name, seed)
    elif model.name == "mlp":
        backbone = MLP(model.hidden, model.use_bias)
    elif model.name == "convnet":
        backbone = ConvNet(
            model.channels, model.hidden, model.kernel_size, model.dropout, model.use_bias
        )
    else:
        backbone = ResNet(width=model.width, imagenet_stem=model.stem == "imagenet")
    standardize = model.standardize or spec.pretrained_architecture
    mean, std = (spec.mean, spec.std) if standardize else ((0.0,), (1.0,))
    dtype = jnp.dtype(model.dtype)
    return classifier(backbone, spec.num_classes, model.use_bias, mean=mean, std=std, dtype=dtype)


def _users_module(name: str, seed: int) -> Any:
    """Calls a class or a function with no arguments but, if it asks for them, NNX's `rngs`."""
    make = import_object(name)
    if not (inspect.isclass(make) or inspect.isfunction(make)):
        return make
    arguments = {}
    if "rngs" in inspect.signature(make.__init__ if inspect.isclass(make) else make).parameters:
        from flax import nnx  # slow to import

        arguments["rngs"] = nnx.Rngs(seed)
    try:
        return make(**arguments)
    except TypeError as error:
        raise UserError(
            f"model.name is {name}, which cannot be built: {first_line(error)}.\n"
            "Give its arguments defaults, or name a function that returns the module."
        ) from error
