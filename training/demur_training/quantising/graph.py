"""Quantising the convolutions of one graph, with ONNX Runtime's own tool."""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper
from onnx.helper import get_node_attr_value

from demur.errors import ExportError, OptionError
from demur.offline import PIXELS
from demur_training.graphs.builder import needed_nodes

# Between two convolutions, these save the way to floats and back.
FOLLOWERS = ("Add", "Clip", "Concat", "MaxPool", "Relu", "Resize")
PRODUCTS = ("Conv", "Gemm", "MatMul")
# The first opset with a scale for each channel.
OLDEST_OPSET = 13
IMAGES_A_RUN = 4
# A transformer has one convolution, and this many matrix products in each block.
PRODUCTS_OF_A_BLOCK = 6


def refuse_unsuited(model: ModelProto) -> None:
    counts = Counter(node.op_type for node in model.graph.node)
    if counts["QuantizeLinear"]:
        raise OptionError("This model computes in int8 already.")
    if counts["MatMul"] >= PRODUCTS_OF_A_BLOCK * counts["Conv"]:
        raise OptionError(
            "--int8 is for convolutional networks, and this one has few or no convolutions "
            "before its first noise. Leave the flag out."
        )


def quantise(model: ModelProto, planes: NDArray[np.float32]) -> ModelProto:
    """`planes` are (N, C, H, W) images in [0, 1], which set the range of each activation."""
    from onnxruntime.quantization import QuantType, quantize_static

    refuse_unsuited(model)
    # The tool logs advice through the root logger.
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            before, after = Path(scratch, "float.onnx"), Path(scratch, "int8.onnx")
            model = _prepared(model)
            onnx.save(model, before)
            quantize_static(
                before,
                after,
                _Feeds(planes, model.graph.input[0].type.tensor_type.shape.dim[0].dim_value),
                op_types_to_quantize=["Conv", *FOLLOWERS],
                nodes_to_quantize=[node.name for node in _worth_quantising(model)],
                per_channel=True,
                # Weights of 7 bits. With 8, sums overflow on a CPU without VNNI.
                reduce_range=True,
                activation_type=QuantType.QUInt8,
                # The mean of each run's extremes, so that one outlier does not set a scale.
                extra_options={"CalibMovingAverage": True},
            )
            return onnx.load(after)
    except Exception as error:  # The tool raises nearly anything.
        cause = " ".join(str(error).split()).rstrip(".")[:300]
        raise ExportError(f"The model cannot be made int8: {cause}.") from error
    finally:
        logging.disable(logging.NOTSET)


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


def _worth_quantising(model: ModelProto) -> Iterator[NodeProto]:
    """The convolutions and what joins them. A last layer stays float, or classes would tie."""
    nodes: Sequence[NodeProto] = model.graph.node
    to_logits = [node for node in needed_nodes(nodes, ["logits"], ()) if node.op_type in PRODUCTS]
    quantised: set[str] = set()
    for node in nodes:
        operands = node.input if node.op_type in ("Add", "Concat") else node.input[:1]
        follows = node.op_type in FOLLOWERS and quantised.issuperset(operands)
        if follows or (node.op_type == "Conv" and node not in to_logits[-1:]):
            quantised.update(node.output)
            yield node


class _Feeds:
    def __init__(self, planes: NDArray[np.float32], fixed_batch: int) -> None:
        size = fixed_batch or IMAGES_A_RUN
        rows = np.arange(max(1, len(planes) // size) * size).reshape(-1, size) % len(planes)
        self._feeds = ({PIXELS: planes[some]} for some in rows)

    def get_next(self) -> dict[str, NDArray[np.float32]] | None:
        return next(self._feeds, None)
