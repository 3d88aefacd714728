"""The trunk's extra output, from which unfamiliar images are told.

It holds each channel's mean and spread at several depths. Early layers notice blank, noisy or
oddly coloured images, which deep ones are trained to ignore.
"""

import math
from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from demur.runtime.trunk import FEATURES, PIXELS
from demur_training.calibration.unfamiliar import CLASS_LAYERS
from demur_training.graphs.builder import Builder

# Each float tensor's axes after the batch; 0 where unknown.
Shapes = dict[str, list[int]]

# A group's covariance is stored whole and read for every image, so its width is capped.
WIDEST_GROUP = 256
MOST_GROUPS = 6
# Of a map with more values than this and sides this long, every third row and column says as much.
LARGE_MAP, LONG_SIDE = 2**17, 28


def add_features(
    builder: Builder, trunk: Sequence[NodeProto], last: Sequence[str], shapes: Shapes
) -> list[int]:
    """Add the nodes that compute `FEATURES`, and return the width of each group in it.

    `last` names the trunk's deepest tensors. The new nodes are valid in every opset from 7 on.
    """
    made_at = {name: place for place, node in enumerate(trunk) for name in node.output}
    # A shortcut reads its map late, after a deeper and often narrower one was made from it.
    convolved = [node.input[0] for node in trunk if node.op_type == "Conv"]
    convolved.sort(key=lambda name: made_at.get(name, -1))
    # The deepest tensor at each resolution.
    by_resolution = {
        tuple(shapes[name][1:]): name
        for name in (*convolved, *last)
        if 1 <= len(shapes.get(name, ())) <= 3 and all(shapes[name])
    }
    taps = list(dict.fromkeys([PIXELS, *list(by_resolution.values())[1 - MOST_GROUPS :]]))
    groups = []
    for name in taps:
        widest = 2 * WIDEST_GROUP if name in taps[-CLASS_LAYERS:] else WIDEST_GROUP
        groups.append(_measure(builder, name, shapes[name], widest))
    columns = [column for group, _ in groups for column in group]
    builder.add("Concat", *columns, output=FEATURES, axis=1)
    return [width for _, width in groups]


def float_shapes(model: ModelProto) -> Shapes:
    graph = model.graph
    return {
        info.name: [axis.dim_value for axis in info.type.tensor_type.shape.dim[1:]]
        for info in (*graph.value_info, *graph.input, *graph.output)
        if info.type.tensor_type.elem_type == TensorProto.FLOAT
    }


def _measure(builder: Builder, tensor: str, shape: list[int], widest: int) -> tuple[list[str], int]:
    def first(count: int, values: str) -> str:
        return builder.add("Gather", values, builder.constant(np.arange(count), np.int64), axis=1)

    if len(shape) == 1 or shape[1:] == [1, 1]:
        width = min(shape[0], widest)
        return [first(width, builder.add("Flatten", tensor))], width
    channels = shape[0]
    # Maps are (channels, height, width), but sequences of tokens are (tokens, channels).
    if len(shape) == 2:
        tensor, channels = builder.add("Transpose", tensor, perm=[0, 2, 1]), shape[1]
    elif math.prod(shape) > LARGE_MAP and min(shape[1:]) >= LONG_SIDE:
        tensor = builder.add("MaxPool", tensor, kernel_shape=[1, 1], strides=[3, 3])
    if channels > widest // 2:
        tensor, channels = first(widest // 2, tensor), widest // 2
    mean = builder.add("GlobalAveragePool", tensor)
    deviation = builder.add("Sub", tensor, mean)
    variance = builder.add("GlobalAveragePool", builder.add("Mul", deviation, deviation))
    spread = builder.add("Sqrt", variance)
    return [builder.add("Flatten", each) for each in (mean, spread)], 2 * channels
