"""Quantising the convolutions of one graph, with ONNX Runtime's own tool."""

import logging
import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper
from onnx.helper import get_node_attr_value

from demur.core.errors import ExportError, OptionError
from demur.runtime.session import open_session
from demur.runtime.trunk import FEATURES, PIXELS
from demur_training.graphs.builder import Builder, cut_model, float_tensor, needed_nodes
from demur_training.progress import say

# Between two convolutions, these save the way to floats and back.
FOLLOWERS = ("Add", "Clip", "Concat", "MaxPool", "Relu", "Resize")
PRODUCTS = ("Conv", "Gemm", "MatMul")
# The first opset with a scale for each channel.
OLDEST_OPSET = 13
IMAGES_A_RUN, COMPARED_IMAGES = 4, 16
FLOAT_SHARES = (0, 0.1, 0.2, 0.4)
# Of the trunk's outputs for a typical image, as a share of how much they differ between images.
MOST_ERROR = 0.15
# A transformer has one convolution, and this many matrix products in each block.
PRODUCTS_OF_A_BLOCK = 6
Planes = NDArray[np.float32]
# ONNX Runtime's largest weight of 7 bits. With 8, sums overflow on a CPU without VNNI.
LARGEST_STEP = 64


def refuse_unsuited(model: ModelProto) -> None:
    counts = Counter(node.op_type for node in model.graph.node)
    if counts["QuantizeLinear"]:
        raise OptionError("This model computes in int8 already.")
    if counts["MatMul"] >= PRODUCTS_OF_A_BLOCK * counts["Conv"]:
        raise OptionError(
            "--int8 is for convolutional networks, and this one has few or no convolutions "
            "before its first noise. Leave the flag out."
        )


def quantise(model: ModelProto, planes: Planes) -> ModelProto:
    """The graph in int8. `planes` are (N, C, H, W) images in [0, 1], which set its ranges."""
    refuse_unsuited(model)
    size = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or IMAGES_A_RUN
    rows = np.arange(max(1, len(planes) // size) * size).reshape(-1, size) % len(planes)
    # The tool logs advice through the root logger.
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return _close_enough(_prepared(model), list(planes[rows]), Path(scratch))
    except Exception as error:  # The tool raises nearly anything.
        cause = " ".join(str(error).split()).rstrip(".")[:300]
        raise ExportError(f"The model cannot be made int8: {cause}.") from error
    finally:
        logging.disable(logging.NOTSET)


def _close_enough(model: ModelProto, batches: list[Planes], scratch: Path) -> ModelProto:
    """Leave more and more of the first convolutions float, which are the most sensitive."""
    from onnxruntime.quantization import QuantType, quantize_static

    some = batches[: math.ceil(COMPARED_IMAGES / len(batches[0]))]
    means, expected = input_means(model, some), _outputs(model, some)
    convolutions = sum(node.op_type == "Conv" for node in model.graph.node)
    for skipped in sorted({round(share * convolutions) for share in FLOAT_SHARES}):
        chosen = [node.name for node in _worth_quantising(model, skipped)]
        if skipped and not chosen:
            break
        onnx.save(with_rounded_weights(model, chosen, means), scratch / "float.onnx")
        quantize_static(
            scratch / "float.onnx",
            scratch / "int8.onnx",
            _Feeds(batches),
            op_types_to_quantize=["Conv", *FOLLOWERS],
            nodes_to_quantize=chosen,
            per_channel=True,
            reduce_range=True,
            activation_type=QuantType.QUInt8,
            # The mean of each run's extremes, so that one outlier does not set a scale.
            extra_options={"CalibMovingAverage": True},
            calibration_cache_path=scratch / "ranges.json",
        )
        int8, left_float = onnx.load(scratch / "int8.onnx"), skipped
        errors = np.linalg.norm(_outputs(int8, some) - expected, axis=1)
        spreads = np.linalg.norm(expected - expected.mean(axis=0), axis=1)
        if np.median(errors) <= MOST_ERROR * np.median(spreads):
            break
    if left_float:
        say(f"The first {left_float} of {convolutions} convolutions stay float32, for accuracy.")
    return int8


def _outputs(model: ModelProto, batches: list[Planes]) -> Planes:
    """What the draws are made from, as one row an image."""
    session = open_session(model.SerializeToString(), "cpu", None)
    names = [output.name for output in model.graph.output if output.name != FEATURES]
    runs = (session.run(names, {PIXELS: planes}) for planes in batches)
    return np.vstack([np.hstack([each.reshape(len(each), -1) for each in run]) for run in runs])


def _prepared(model: ModelProto) -> ModelProto:
    """A copy that the tool can take: a recent opset, named nodes, and weights in float32."""
    opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    if opset < OLDEST_OPSET:
        model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    copy = ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for number, node in enumerate(list(graph.node)):
        node.name = f"node_{number}"
        to_float = node.op_type == "Cast" and get_node_attr_value(node, "to") == TensorProto.FLOAT
        stored = weights.get(node.input[0]) if to_float else None
        if stored and stored.data_type == TensorProto.FLOAT16:
            widened = numpy_helper.to_array(stored).astype(np.float32)
            stored.CopyFrom(numpy_helper.from_array(widened, node.output[0]))
            graph.node.remove(node)
    return copy


def _worth_quantising(model: ModelProto, skipped: int) -> Iterator[NodeProto]:
    """The convolutions and what joins them. A last layer stays float, or classes would tie."""
    nodes: Sequence[NodeProto] = model.graph.node
    to_logits = [node for node in needed_nodes(nodes, ["logits"], ()) if node.op_type in PRODUCTS]
    left_float = [node for node in nodes if node.op_type == "Conv"][:skipped] + to_logits[-1:]
    quantised: set[str] = set()
    for node in nodes:
        operands = node.input if node.op_type in ("Add", "Concat") else node.input[:1]
        follows = node.op_type in FOLLOWERS and quantised.issuperset(operands)
        if follows or (node.op_type == "Conv" and node not in left_float):
            quantised.update(node.output)
            yield node


class _Feeds:
    def __init__(self, batches: list[Planes]) -> None:
        self._feeds = ({PIXELS: planes} for planes in batches)

    def get_next(self) -> dict[str, Planes] | None:
        return next(self._feeds, None)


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
    """A copy in which the chosen nodes' weights are float still, but lie on the int8 steps.

    A convolution's inputs are seldom centred, so the errors of its weights add up to a constant,
    which is most of what 7-bit weights cost. Each bias is moved to make up for it.
    """
    graph, builder, nodes = model.graph, Builder("rounded"), []
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for original in graph.node:
        node = NodeProto()
        node.CopyFrom(original)
        nodes.append(node)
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
