"""Rounding convolutions' weights, and moving each bias to make up for it.

A convolution's inputs are seldom centred, so the errors of its weights add up to a constant. Left
in, that constant is most of what 7-bit weights cost.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, numpy_helper

from demur.runtime.session import open_session
from demur.runtime.trunk import PIXELS
from demur_training.make.graphs.builder import Builder, cut_model, float_tensor

Planes = NDArray[np.float32]
# ONNX Runtime's largest weight of 7 bits. With 8, sums overflow on a CPU without VNNI.
LARGEST_STEP = 64


def input_means(model: ModelProto, batches: Sequence[Planes]) -> dict[str, Planes]:
    """The mean of each channel, for every tensor that a convolution reads."""
    graph, builder = model.graph, Builder("input_mean")
    names = list(dict.fromkeys(node.input[0] for node in graph.node if node.op_type == "Conv"))
    means = [builder.add("Flatten", builder.add("GlobalAveragePool", name)) for name in names]
    outputs = [float_tensor(mean, "batch", f"{mean}_channels") for mean in means]
    measuring = cut_model(model, [*graph.node, *builder.nodes], graph.input, outputs)
    session = open_session(measuring.SerializeToString(), "cpu", None)
    by_tensor = zip(*(session.run(None, {PIXELS: planes}) for planes in batches), strict=True)
    return {name: np.vstack(rows).mean(axis=0) for name, rows in zip(names, by_tensor, strict=True)}


def with_rounded_weights(
    model: ModelProto, chosen: Sequence[str], means: Mapping[str, Planes]
) -> ModelProto:
    """A copy in which the chosen nodes' weights are float still, but lie on the int8 steps."""
    graph, builder, nodes = model.graph, Builder("rounded"), []
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for original in graph.node:
        nodes.append(node := NodeProto())
        node.CopyFrom(original)
        names = [name for name in node.input[1:] if name]
        if node.op_type != "Conv" or node.name not in chosen or not stored.keys() >= set(names):
            continue
        kernel, *bias = (numpy_helper.to_array(stored[name]) for name in names)
        rows = kernel.reshape(*kernel.shape[:2], -1)
        step = np.abs(rows).max(axis=(1, 2), keepdims=True).clip(1e-30) / LARGEST_STEP
        rounded = np.rint(rows / step) * step
        by_group = means[node.input[0]].reshape(-1, kernel.shape[1])
        inputs = by_group.repeat(len(kernel) // len(by_group), axis=0)
        lost = ((rows - rounded).sum(axis=2) * inputs).sum(axis=1)
        node.input[1:] = map(builder.constant, (rounded.reshape(kernel.shape), lost + sum(bias)))
    return cut_model(model, nodes, graph.input, graph.output, builder.weights)
