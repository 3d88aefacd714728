"""The trunk's extra output, from which unfamiliar images are told.

It holds each channel's mean and spread at several depths. Early layers notice blank, noisy or
oddly coloured images, which deep ones are trained to ignore.
"""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from demur.offline import FEATURES, PIXELS

# Each float tensor's axes after the batch; 0 where unknown.
Shapes = dict[str, list[int]]

# A group's covariance is stored whole, so its width is capped.
WIDEST_GROUP = 512
MOST_GROUPS = 6


def feature_nodes(
    trunk: Sequence[NodeProto], crossing: Sequence[str], shapes: Shapes
) -> tuple[list[NodeProto], list[int]]:
    """Nodes that compute `FEATURES`, and the width of each group in it."""
    convolved = [node.input[0] for node in trunk if node.op_type == "Conv"]
    # The deepest tensor at each resolution.
    by_resolution = {
        tuple(shapes[name][1:]): name
        for name in (*convolved, *crossing)
        if 1 <= len(shapes.get(name, ())) <= 3 and all(shapes[name])
    }
    taps = dict.fromkeys([PIXELS, *list(by_resolution.values())[1 - MOST_GROUPS :]])
    builder = _Builder()
    groups = [builder.measure(name, shapes[name]) for name in taps]
    columns = [column for group, _ in groups for column in group]
    builder.nodes.append(helper.make_node("Concat", columns, [FEATURES], axis=1))
    return builder.nodes, [width for _, width in groups]


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []

    def add(self, operator: str, *inputs: str, **attributes: object) -> str:
        name = f"{FEATURES}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], None, None, **attributes))  # type: ignore[arg-type]
        return name

    def numbers(self, *values: int) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    def first(self, count: int, rows: str) -> str:
        return self.add("Slice", rows, self.numbers(0), self.numbers(count), self.numbers(1))

    def measure(self, tensor: str, shape: list[int]) -> tuple[list[str], int]:
        if len(shape) == 1 or shape[1:] == [1, 1]:
            width = min(shape[0], WIDEST_GROUP)
            return [self.first(width, self.add("Flatten", tensor))], width
        # Maps are (channels, height, width), and sequences of tokens (tokens, channels).
        axes, channels = ((2, 3), shape[0]) if len(shape) == 3 else ((1,), shape[1])
        mean = self.add("ReduceMean", tensor, self.numbers(*axes))
        deviation = self.add("Sub", tensor, mean)
        variance = self.add(
            "ReduceMean", self.add("Mul", deviation, deviation), self.numbers(*axes)
        )
        width = min(channels, WIDEST_GROUP // 2)
        statistics = (mean, self.add("Sqrt", variance))
        return [self.first(width, self.add("Flatten", values)) for values in statistics], 2 * width
