"""Running a part of a graph, to see what it does whichever nodes an exporter wrote for it."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper

from demur.runtime.session import Session, open_session
from demur_training.graphs.builder import cut_model, needed_nodes, tensors_read

Tensors = Mapping[str, NDArray[Any]]
PRODUCTS = ("Gemm", "MatMul", "Conv")


def open_part(model: onnx.ModelProto, like: Tensors, wanted: Sequence[str]) -> Session:
    """A session that computes the `wanted` tensors from ones with the names and types of `like`."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(values.dtype), None)
        for name, values in like.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in wanted]
    part = cut_model(model, model.graph.node, inputs, outputs)
    return open_session(part.SerializeToString(), "cpu", None)


def run_part(model: onnx.ModelProto, given: Tensors, wanted: Sequence[str]) -> list[NDArray[Any]]:
    return list(open_part(model, given, wanted).run(wanted, given))


def is_layer(node: onnx.NodeProto) -> bool:
    """Whether it multiplies by learned weights, in floats or in any quantised form."""
    return any(product in node.op_type for product in PRODUCTS)


def ending_of(graph: onnx.GraphProto, outputs: Sequence[str]) -> tuple[list[str], list[str]]:
    """What the last layers hand on towards `outputs`, and the tensors that are made from that."""
    starts = {info.name for info in graph.input} - {each.name for each in graph.initializer}
    for node in filter(is_layer, graph.node):
        # An optimiser may have fused the activation into the layer.
        if all(attribute.name != "activation" for attribute in node.attribute):
            starts.update(node.output)
    nodes = needed_nodes(graph.node, outputs, starts)
    read = {*outputs, *(name for node in nodes for name in tensors_read(node))}
    return sorted(starts & read), [name for node in nodes for name in node.output if name]
