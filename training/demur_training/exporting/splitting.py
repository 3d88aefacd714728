"""Cutting a graph where the noise begins."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx
from onnx import NodeProto, helper

from demur.errors import ExportError
from demur.offline import FEATURES, PIXELS
from demur_training.exporting.features import Shapes, feature_nodes

LOGITS = "logits"


@dataclass(frozen=True)
class Graphs:
    trunk: onnx.ModelProto
    head: onnx.ModelProto
    feature_groups: list[int]


def split_graph(model: onnx.ModelProto, masks: Sequence[str]) -> Graphs:
    """The trunk is all that depends on the pixels and on no mask; the head is the rest."""
    graph = model.graph
    described = {info.name: info for info in (*graph.value_info, *graph.input, *graph.output)}
    from_pixels, noisy = _descendants(graph.node, {PIXELS}), _descendants(graph.node, set(masks))
    if masks and LOGITS not in noisy:
        raise ExportError("No dropout of the network affects its output.")
    in_trunk = from_pixels - noisy

    reads = (
        name for node in _needed(graph.node, [LOGITS], in_trunk) for name in _values_read(node)
    )
    crossing = [name for name in dict.fromkeys([*reads, LOGITS]) if name in in_trunk]
    if not crossing:
        raise ExportError("The network's output does not depend on the image.")
    head_nodes = _needed(_batch_size_from(crossing[0], graph), [LOGITS], in_trunk)
    crossing += sorted({n for node in head_nodes for n in node.input} & in_trunk - set(crossing))

    shapes: Shapes = {
        name: [axis.dim_value for axis in info.type.tensor_type.shape.dim[1:]]
        for name, info in described.items()
        if name in in_trunk and info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
    trunk_nodes = _needed(_batch_size_from(PIXELS, graph), crossing, {PIXELS})
    measuring, widths = feature_nodes(trunk_nodes, crossing, shapes)
    features = helper.make_tensor_value_info(
        FEATURES, onnx.TensorProto.FLOAT, ["batch", sum(widths)]
    )

    # The tensors that cross get names of their own, since one may be an input or the output.
    aliases = {name: f"trunk_{index}" for index, name in enumerate(crossing)}
    border = [helper.make_value_info(aliases[name], described[name].type) for name in crossing]
    leaving = [helper.make_node("Identity", [name], [alias]) for name, alias in aliases.items()]
    entering = [helper.make_node("Identity", [alias], [name]) for name, alias in aliases.items()]
    return Graphs(
        _model(
            model,
            "trunk",
            trunk_nodes + measuring + leaving,
            [described[PIXELS]],
            [*border, features],
        ),
        _model(
            model,
            "head",
            entering + head_nodes,
            border + [described[mask] for mask in masks],
            [described[LOGITS]],
        ),
        widths,
    )


def _values_read(node: NodeProto) -> Sequence[str]:
    return () if node.op_type in ("Shape", "Size") else node.input


def _descendants(nodes: Sequence[NodeProto], origins: set[str]) -> set[str]:
    reached = set(origins)
    for node in nodes:
        if reached.intersection(_values_read(node)):
            reached.update(node.output)
    return reached


def _needed(
    nodes: Sequence[NodeProto], outputs: Sequence[str], given: Collection[str]
) -> list[NodeProto]:
    wanted = {name for name in outputs if name not in given}
    kept = []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            kept.append(node)
            wanted.update(name for name in node.input if name and name not in given)
    return kept[::-1]


def _batch_size_from(tensor: str, graph: onnx.GraphProto) -> list[NodeProto]:
    """The exporter reads the batch size off any input, but each half has a batch of its own."""
    inputs = {info.name for info in graph.input}

    def reads_batch_size(node: NodeProto) -> bool:
        span = {attribute.name: attribute.i for attribute in node.attribute}
        first_axis = (span.get("start", 0), span.get("end")) == (0, 1)
        return node.op_type == "Shape" and node.input[0] in inputs and first_axis

    return [
        helper.make_node("Shape", [tensor], node.output, end=1) if reads_batch_size(node) else node
        for node in graph.node
    ]


def _model(
    whole: onnx.ModelProto,
    name: str,
    nodes: list[NodeProto],
    inputs: list[onnx.ValueInfoProto],
    outputs: list[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    used = {tensor for node in nodes for tensor in node.input}
    weights = [tensor for tensor in whole.graph.initializer if tensor.name in used]
    graph = helper.make_graph(nodes, name, inputs, outputs, weights)
    return helper.make_model(
        graph, opset_imports=whole.opset_import, ir_version=whole.ir_version, producer_name="demur"
    )
