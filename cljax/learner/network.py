"""The part of a taught model that needs JAX: its network, training, and conversion to ONNX."""

import dataclasses
import hashlib
import logging
from typing import Any, Self

import jax
import numpy as np
import onnx
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from cljax.backends.plugins import has_accelerator
from cljax.core import State, path_name, unchanged
from cljax.data.dataset import load_unlabelled
from cljax.data.examples import Examples
from cljax.data.tasks import DataSpec, Task
from cljax.errors import UserError
from cljax.experiment.logs import progress_bar, show_chunk
from cljax.experiment.lost_classes import warn_of_unstored_classes
from cljax.experiment.preparing import (
    cached_programs,
    make_programs,
    make_spec,
    options_of,
    with_card,
)
from cljax.experiment.states import finite_copy
from cljax.graphs.builder import as_model
from cljax.graphs.int8 import quantize_if_faithful
from cljax.graphs.tracing import trace
from cljax.learner.settings import has_graph
from cljax.learner.version import Arrays, Version
from cljax.methods.averaging import averaged
from cljax.models.pretrained import read_weights
from cljax.steps.closed_form import HEAD, ClosedForm
from cljax.steps.features import Embedding
from cljax.training.devices import to_devices, to_host
from cljax.training.encoding import MemoryCache, steady_batch_size
from cljax.training.loop import Loop, Position
from cljax.training.programs import Programs

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Network:
    """A method with its state. One compiled program serves any number of images."""

    programs: Programs
    state: State
    batch_size: int

    @classmethod
    def of(cls, version: Version) -> Self:
        """Rebuilds the method and its state from a stored version of a model."""
        programs = make_programs(version.config, version.spec)
        if "graph" in version.arrays:  # a float32 graph holds the weights under their names
            graph = onnx.load_from_string(version.arrays["graph"]["onnx"].tobytes()).graph
            named = (tensor for tensor in graph.initializer if "." in tensor.name)
            state = _backbone_state({each.name: onnx.numpy_helper.to_array(each) for each in named})
        else:
            arrays = version.arrays["state"]
            like = programs.abstract_state(int(arrays.get("task", 0)))
            state = _restore(like if version.kind == "trained" else _without_head(like), arrays)
        batch_size = steady_batch_size(programs.method.setup, version.config.run.eval_batch_size)
        return cls(programs, to_devices(state, programs.mesh), batch_size)

    def logits(self, images: np.ndarray) -> np.ndarray:
        """Maps uint8 [N, H, W, C] to [N, learned classes]."""
        logits = self.programs.logits(self.state, _unlabelled(images), self.batch_size)
        return logits[:, to_host(self.state.seen_classes)]

    def features(self, images: np.ndarray) -> np.ndarray:
        method = self.programs.method
        if isinstance(method, ClosedForm):
            with jax.default_matmul_precision("highest"):  # so that a GPU gives a CPU's features
                return self._embed(method.features, images)
        if "backbone" not in self.state.params:
            raise UserError("The model's method has no backbone to embed with.")
        return self._embed(
            lambda state, *batch: method.setup.embed(averaged(state), *batch), images
        )

    def _embed(self, embed: Embedding, images: np.ndarray) -> np.ndarray:
        return self.programs.over("embed", embed, self.state, _unlabelled(images), self.batch_size)


def _unlabelled(images: np.ndarray) -> Examples:
    return Examples.from_arrays(images, np.zeros(len(images)))


def _restore(like: State, arrays: Arrays) -> State:
    """Rebuilds a state with the structure of `like` from its stored arrays.

    Empty arrays are not stored, and bfloat16 arrays are stored as raw bytes.
    """

    def leaf(path: Any, shape: jax.ShapeDtypeStruct) -> np.ndarray:
        array = arrays[path_name(path)] if shape.size else np.zeros(shape.shape, shape.dtype)
        return array.view(shape.dtype)

    return jax.tree.map_with_path(leaf, like)


def _without_head(state: State) -> State:
    """Returns the part of a closed-form method's state that its features depend on."""
    memory = {name: value for name, value in state.memory.items() if name not in HEAD}
    return State(state.params, state.batch_stats, {}, memory, None, None, None)  # type: ignore[arg-type]


def _backbone_state(weights: Arrays) -> State:
    tree = unflatten_dict(weights, sep=".")
    return State(tree["params"], tree.get("batch_stats", {}), {}, {}, None, None, None)  # type: ignore[arg-type]


def closed_form_version(
    config: ConfigDict, spec: DataSpec, method: ClosedForm, state: State, precision: str
) -> Version:
    """Returns a model that holds no images yet, whose encoder computes the method's features."""
    weights, digest = finite_copy(_without_head(state)), hashlib.sha256()
    for array in weights.values():
        digest.update(array.tobytes())
    # Corrections are exact only if the features were not trained on the labels. Otherwise the
    # model keeps sufficient statistics (the kind "sums") instead of a table of features.
    is_fixed = not jax.tree.leaves(method.setup.trained(state.params))
    version = Version(config, spec, "table" if is_fixed else "sums", fingerprint=digest.hexdigest())
    size = method.held_out_per_class
    version = version.replace(heads=method.heads, ridges=method.ridges, sample_size=size)
    if not has_graph(config):
        return version.replace(precision=config.model.dtype).with_arrays(state=weights)

    def encode(view: jax.Array, weights: Arrays = weights) -> jax.Array:
        return method.features(_backbone_state(weights), view)

    example = np.zeros((1, *spec.image_shape), np.uint8)
    if precision == "int8" and (graph := quantize_if_faithful(trace("view", encode, example))):
        version = version.replace(precision="int8")
    else:
        graph = trace("view", encode, example, weights)
    if version.precision != precision:
        logger.info("In int8 this backbone gives other features, so the model keeps float32.")
    data = np.frombuffer(as_model(graph).SerializeToString(), np.uint8)
    return version.with_arrays(graph={"onnx": data})


def pretrained_version(config: ConfigDict, spec: DataSpec, precision: str | None) -> Version:
    """Returns a new analytic model on a pretrained backbone. It compiles no network."""
    spec = with_card(config, spec)
    architecture, is_vit = spec.pretrained_architecture, "patch_size" in spec.pretrained_options
    if is_vit and not spec.has_text_tower:
        options = spec.pretrained_options | {"pools_patches": True}
        spec = dataclasses.replace(spec, pretrained_options=options)
    has_dense_layers = is_vit or architecture.startswith("convnext")
    if precision == "int8" and not has_dense_layers:
        raise UserError(f"int8 is for a ViT or a ConvNeXt, not {architecture}. Drop --precision.")
    precision = precision or ("int8" if has_dense_layers and not has_accelerator() else "float32")
    programs = make_programs(config, spec)
    programs.check_pretraining()
    assert isinstance(programs.method, ClosedForm)
    weights = read_weights(config.model.pretrained, spec.pretrained_revision)
    parts = {part: {"backbone": tree} for part, tree in weights.items() if part != "head"}
    state = _backbone_state(flatten_dict(parts, sep="."))
    return closed_form_version(config, spec, programs.method, state, precision)


def first_version(config: ConfigDict, spec: DataSpec, examples: Examples) -> Version:
    """Returns a new model without an ONNX graph.

    A closed-form method that has `first_stages` first trains its features on the examples.
    """
    task = _task(examples)
    spec = make_spec(config, task, spec.class_names, spec.image_format)
    programs = make_programs(config, spec)
    method, state = programs.method, programs.init()
    if not isinstance(method, ClosedForm):
        version = Version(config, spec, "trained", precision=config.model.dtype)
        return version.with_arrays(state=finite_copy(state))
    if method.first_stages:
        fitting = method.replace(stages=lambda task: method.first_stages, end_task=unchanged)
        state = _train(Programs(fitting, programs.mesh, config.seed), config, task, state, 0)
    return closed_form_version(config, spec, method, state, "float32")


def train_further(version: Version, settings: ConfigDict, examples: Examples) -> Version:
    """Trains on the examples. The spec already has the new classes, and the state grows to fit."""
    spec, arrays = version.spec, version.arrays["state"]
    programs = cached_programs(settings, spec, MemoryCache())
    like = programs.abstract_state(int(arrays["task"]))
    state = to_devices(jax.tree.map(_resize, _restore(like, arrays), like), programs.mesh)
    source = settings.data.unlabelled_source, spec.image_format, settings.run.resident_mb
    task = _task(examples, load_unlabelled(*source)[0])
    state = _train(programs, settings, task, state, len(version.calls))
    warn_of_unstored_classes(state, spec.class_names)
    return version.with_arrays(state=finite_copy(state))


def _task(examples: Examples, unlabelled: Examples | None = None) -> Task:
    classes = tuple(np.unique(examples.labels).tolist())
    return Task(examples, examples, classes, unlabelled=unlabelled)


def _resize(array: np.ndarray, like: jax.ShapeDtypeStruct) -> np.ndarray:
    """Pads or truncates an array to the shape of `like`, after classes have been added.

    A class axis is padded with zeros, and each class's share of a fixed-size memory is truncated. A
    new class's logit thus starts at zero on old images. Random weights would compete with the old
    classes in ways that methods without replay cannot correct.
    """
    resized = np.zeros(like.shape, like.dtype)
    shared = tuple(slice(min(sizes)) for sizes in zip(array.shape, like.shape, strict=True))
    resized[shared] = array[shared]
    return resized


def _train(programs: Programs, settings: ConfigDict, task: Task, state: State, index: int) -> State:
    if programs.method.looks_at_test_data(index + 1):
        raise UserError(
            "This method chooses its epochs on test data, and a taught model has no test data. "
            "Start a model without method.epoch_choice=test."
        )
    loop = Loop(programs, options_of(settings), [task], state)
    with progress_bar(sum(schedule.steps for schedule in loop.schedules(task, index))) as bar:
        for chunk in loop.learn(task, Position(task=index)):
            show_chunk(bar, chunk)
    return loop.state
