"""Joins the graphs of an encoder and a head into one classifier for any number of images."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from cljax.graphs.builder import GraphBuilder, as_model, integers, shape_of, tensor_info


def classifier(
    encoders: Sequence[onnx.GraphProto],
    head: onnx.GraphProto,
    names: Sequence[str],
    has_views: bool,
    metadata: Mapping[str, str],
) -> bytes:
    """Returns an ONNX file whose input `images` is uint8 [N, H, W, 3].

    The graphs see one image at a time, so that no answer depends on the rest of the batch.

    Args:
      encoders: each maps one view [1, H, W, 3] to a vector [1, D].
      head: maps those vectors side by side, and averaged over an image's views, to outputs [1, …].
      names: what the file calls those outputs.
      has_views: whether an image may have V views below each other, in [N, V·H, W, 3].
      metadata: is stored in the file.
    """
    graph, shape = GraphBuilder("cljax"), shape_of(encoders[0].input[0])
    views = graph.add("Reshape", "images", integers([-1, *shape]))
    vectors = [graph.add("Scan", views, body=each, num_scan_inputs=1) for each in encoders]
    count = graph.add("Shape", "images", end=1)
    sizes = graph.add("Concat", count, integers([-1, shape_of(head.input[0])[1]]), axis=0)
    by_image = graph.add("Reshape", graph.add("Concat", *vectors, axis=2), sizes)
    means = graph.add("ReduceMean", by_image, integers([1]))
    results = graph.add_many("Scan", len(head.output), means, body=head, num_scan_inputs=1)
    outputs = {}
    for name, result, output in zip(names, results, head.output, strict=True):
        info = tensor_info(name, np.float32, ["N", *shape_of(output)[1:]])
        outputs[graph.add("Squeeze", result, integers([1]))] = info
    height = "rows" if has_views else shape[1]
    model = as_model(
        graph.graph([tensor_info("images", np.uint8, ["N", height, *shape[2:]])], outputs)
    )
    onnx.helper.set_model_props(model, dict(metadata))
    return model.SerializeToString()
