"""A tiny detector in the forms that Ultralytics exports, and pictures for it.

Each cell of 4 by 4 pixels is a candidate. Its score for a colour rises with that channel's mean,
and its box is so large that it overlaps those of its neighbours.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper
from PIL import Image

from demur_training.graphs.builder import Builder, float_tensor

NAMES = ("red", "green", "blue")
SIDE, STRIDE, BOX = 32, 4, (28, 12)
LISTED = 20


def write_detector(path, listed=False, batch=1, side=SIDE, opset=17, **about):
    """`listed` gives the strongest boxes as rows of six. `batch` and `side` may be names."""
    graph, cell = Builder("yolo"), [STRIDE, STRIDE]
    add, numbers = graph.add, lambda *values: graph.constant(values, np.int64)
    weights = graph.constant(np.eye(3)[..., None, None] * np.ones(cell) * 24 / STRIDE**2)
    logits = add("Conv", "images", weights, graph.constant([-18] * 3), strides=cell)
    ones = add("Gather", add("Pow", logits, graph.constant(0)), numbers(0), axis=1)
    cells = [add("CumSum", ones, graph.constant(axis, np.int64)) for axis in (3, 2)]
    centres = add("Sub", add("Concat", *cells, axis=1), graph.constant(0.5))
    centres = add("Mul", centres, graph.constant(STRIDE))
    sizes = add("Mul", ones, graph.constant(np.reshape(BOX, (2, 1, 1))))
    scores = graph.reshape(add("Sigmoid", logits), 0, 3, -1)
    if listed:
        half = add("Mul", sizes, graph.constant(0.5))
        edges = add("Concat", add("Sub", centres, half), add("Add", centres, half), axis=1)
        edges = add("Transpose", graph.reshape(edges, 0, 4, -1), perm=[0, 2, 1])
        best = add("ReduceMax", scores, axes=[1], keepdims=0)
        classes = add("Cast", add("ArgMax", scores, axis=1), to=TensorProto.FLOAT)
        rows = add("Concat", edges, *(graph.reshape(x, 0, -1, 1) for x in (best, classes)), axis=2)
        graph.nodes.append(helper.make_node("TopK", [best, numbers(LISTED)], ["top", "places"]))
        places = add("Expand", graph.reshape("places", 0, -1, 1), numbers(1, 1, 6))
        add("GatherElements", rows, places, axis=1, output="output0")
    else:
        boxes = graph.reshape(add("Concat", centres, sizes, axis=1), 0, 4, -1)
        add("Concat", boxes, scores, axis=1, output="output0")
    ends = [float_tensor("images", batch, 3, side, side)], [float_tensor("output0", "n", "a", "b")]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "main", *ends, graph.weights),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=8,
    )
    usual = {"author": "Ultralytics", "task": "detect", "stride": STRIDE, "imgsz": [SIDE, SIDE]}
    about = usual | {"names": dict(enumerate(NAMES))} | about
    helper.set_model_props(model, {key: str(value) for key, value in about.items()})
    onnx.save(model, path)
    return path


def spots(size, *marks, seed=0):
    """Dark noise with squares of 4 pixels, each given as (channel, left, top, brightness)."""
    pixels = np.random.default_rng(seed).integers(0, 150, (size[1], size[0], 3), dtype=np.uint8)
    for channel, left, top, brightness in marks:
        pixels[top : top + STRIDE, left : left + STRIDE, channel] = brightness
    return Image.fromarray(pixels)
