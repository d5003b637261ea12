"""Builds the method that a resolved config describes."""

import inspect
from typing import Any

from ml_collections import ConfigDict

from cljax.config.catalog import METHODS, is_users_own, method_fields
from cljax.core import Method, PyTree
from cljax.data.tasks import DataSpec
from cljax.errors import UserError, unknown
from cljax.experiment.networks import build_network
from cljax.io.plugins import import_object
from cljax.steps.setup import Setup


def build_setup(config: ConfigDict, spec: DataSpec) -> Setup:
    return Setup(
        network=build_network(config.model, spec),
        image_shape=spec.image_shape,
        num_classes=spec.num_classes,
        epochs=config.train.epochs,
        learning_rate=config.train.learning_rate,
        augment=config.train.augment,
        has_boundaries=spec.has_boundaries,
        is_class_incremental=config.scenario.kind == "split",
        is_pretrained=bool(spec.pretrained_architecture or config.model.init_from),
    )


def build_method(config: ConfigDict, spec: DataSpec, backbone_weights: PyTree = None) -> Method:
    """Calls the base's function, if there is a base, and then the method's own.

    Each gets the fields of `config.method` that its signature names.
    """
    fields = config.method.to_dict()
    names = [fields.pop(key) for key in ("base", "name") if key in fields]
    accepted = {path.removeprefix("method.") for name in names for path in method_fields(name)}
    built: Any = build_setup(config, spec).replace(backbone_weights=backbone_weights)
    for name in names:
        function = import_object(name if is_users_own(name) else METHODS[name].target)
        parameters = list(inspect.signature(function).parameters)[1:]
        accepted.update(parameters)
        built = function(built, **{key: fields[key] for key in parameters if key in fields})
        if not isinstance(built, Method):
            raise UserError(f"{name} must return a cljax.core.Method, not {type(built).__name__}.")
    for stray in fields.keys() - accepted:
        raise unknown("config field", f"method.{stray}", [f"method.{key}" for key in accepted])
    return built
