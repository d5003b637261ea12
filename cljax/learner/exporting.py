"""A model as one ONNX file, which runs with no JAX."""

import copy
import json
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

import cljax
from cljax.backends.flattening import flattened
from cljax.data.images import ImageFormat
from cljax.errors import CljaxError, UserError, first_line
from cljax.experiment.methods import build_method
from cljax.io.storage import write_bytes
from cljax.learner.corrections import Version
from cljax.learner.familiarity import judged, measured, threshold_for

_OPSET, _TOLERANCE = 21, 1e-3
_OUTPUTS = ("probabilities", "familiarity")
_LUMA = np.array([19595, 38470, 7471], np.float32)  # Pillow's, in 65,536ths


def export(version: Version, file: epath.Path, keep: float) -> None:
    """Writes nothing unless ONNX Runtime gives cljax's answers on test patterns."""
    if file.suffix.lower() != ".onnx":
        raise UserError(f"{file} is to be an ONNX file. End its name with .onnx.")
    try:
        import jax2onnx
        import onnx
    except ImportError as error:
        raise UserError(
            f"Exporting needs {error.name}. Install cljax with its extra: pip install '.[onnx]'"
        ) from error
    spec, config = version.manifest.spec, copy.deepcopy(version.manifest.config)
    config.model.dtype = "float32"
    method, state = build_method(config, spec), version.state
    learned, (gauge, held_out) = np.flatnonzero(state.seen_classes), measured(method, state)
    threshold = threshold_for(held_out, keep)

    def answer(images: jax.Array) -> tuple[jax.Array, jax.Array]:
        if spec.image_shape[2] == 1:
            luma = (images.astype(jnp.float32) * _LUMA).sum(axis=-1, keepdims=True)
            images = jnp.floor((luma + 2**15) / 2**16).astype(jnp.uint8)
        probabilities, familiarity = judged(method, state, images, gauge)
        return probabilities[:, learned], familiarity

    shape = (*spec.image_shape[:2], 3)
    of_one = flattened(answer, jax.ShapeDtypeStruct((1, *shape), np.uint8))
    for name in ("jax2onnx", "onnx_ir"):  # they warn of each unused plug-in and untyped shape
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        graph = jax2onnx.to_onnx(
            lambda images: tuple(x[:, 0] for x in jax.vmap(of_one)(images[:, None])),
            [jax.ShapeDtypeStruct(("N", *shape), np.uint8)],
            model_name="cljax",
            opset=_OPSET,
            input_names=["images"],
            output_names=_OUTPUTS,
        )
        metadata = {
            "class_names": json.dumps(version.manifest.learned_names),
            "preprocessing": json.dumps(_preprocessing(spec.image_format)),
            "unknown_threshold": json.dumps(threshold),
            "cljax": cljax.__version__,
        }
        onnx.helper.set_model_props(graph, metadata)
        data = graph.SerializeToString()
        _check(data, jax.jit(of_one), shape)
    except Exception as error:  # the converter and the runtime share no base class
        raise CljaxError(f"This model cannot be written as ONNX: {first_line(error)}.") from error
    write_bytes(file, data)


def _preprocessing(wanted: ImageFormat) -> dict[str, Any]:
    height, width, _ = wanted.shape
    scaled = [int(side / wanted.crop + 1e-6) for side in (height, width)]
    keeps_shape = wanted.framing != "stretch"
    return {
        "height": height,
        "width": width,
        "scaled_height": scaled[0],
        "scaled_width": scaled[1],
        "keeps_aspect_ratio": keeps_shape,
        "interpolation": wanted.interpolation,
        "value_range": wanted.value_range,
        "steps": "Turn the image upright and make it 8-bit RGB. "
        f"Scale it {'until it just covers' if keeps_shape else 'to'} {scaled[1]}×{scaled[0]}, with "
        f"the {wanted.interpolation} filter. Crop {width}×{height} from the centre; "
        f"half a pixel rounds {'down' if wanted.framing == 'transformers' else 'to even'}.",
    }


def _check(data: bytes, of_one: Callable[..., Any], shape: tuple[int, ...]) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    image, row, column, channel = np.indices((2, *shape))
    waves = np.sin(row * (channel + 1) / (3 + image) + column**2 / (4 * shape[1]))
    images = (127.5 + 127.5 * waves).astype(np.uint8)
    expected = map(np.concatenate, zip(*(of_one(each[None]) for each in images), strict=True))
    for name, got, wanted in zip(
        _OUTPUTS, session.run(None, {"images": images}), expected, strict=True
    ):
        if not np.allclose(got, wanted, rtol=_TOLERANCE, atol=_TOLERANCE):
            raise ValueError(f"its {name} would be off by {np.abs(got - wanted).max():.2g}")
