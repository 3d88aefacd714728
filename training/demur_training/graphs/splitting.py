"""Cutting a graph where the noise begins."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx
from onnx import NodeProto, helper

from demur.core.errors import ExportError
from demur.runtime.trunk import FEATURES, PIXELS
from demur_training.graphs.builder import (
    Builder,
    cut_model,
    descendants,
    float_tensor,
    needed_nodes,
    values_read,
)
from demur_training.graphs.features import Shapes, add_features, float_shapes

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
    from_pixels, noisy = descendants(graph.node, {PIXELS}), descendants(graph.node, set(masks))
    if masks and LOGITS not in noisy:
        raise ExportError("No dropout of the network affects its output.")
    in_trunk = from_pixels - noisy

    reads = (
        name for node in needed_nodes(graph.node, [LOGITS], in_trunk) for name in values_read(node)
    )
    crossing = [name for name in dict.fromkeys([*reads, LOGITS]) if name in in_trunk]
    if not crossing:
        raise ExportError("The network's output does not depend on the image.")
    head_nodes = needed_nodes(_batch_size_from(crossing[0], graph), [LOGITS], in_trunk)
    crossing += sorted({n for node in head_nodes for n in node.input} & in_trunk - set(crossing))

    shapes = {name: shape for name, shape in _shapes(model).items() if name in in_trunk}
    trunk_nodes = needed_nodes(_batch_size_from(PIXELS, graph), crossing, {PIXELS})
    measuring = Builder(FEATURES)
    widths = add_features(measuring, trunk_nodes, crossing, shapes)
    features = float_tensor(FEATURES, "batch", sum(widths))

    # The tensors that cross get names of their own, since one may be an input or the output.
    aliases = {name: f"trunk_{index}" for index, name in enumerate(crossing)}
    border = [helper.make_value_info(aliases[name], described[name].type) for name in crossing]
    leaving = [helper.make_node("Identity", [name], [alias]) for name, alias in aliases.items()]
    entering = [helper.make_node("Identity", [alias], [name]) for name, alias in aliases.items()]
    trunk = trunk_nodes + measuring.nodes + leaving
    head_inputs = border + [described[mask] for mask in masks]
    return Graphs(
        cut_model(model, trunk, [described[PIXELS]], [*border, features], measuring.weights),
        cut_model(model, entering + head_nodes, head_inputs, [described[LOGITS]]),
        widths,
    )


def _shapes(model: onnx.ModelProto) -> Shapes:
    """Each tensor's shape.

    A map's side that follows the image's gets a made-up length, which tells it from others.
    """
    shapes, lengths = float_shapes(model), dict[str, int]()
    for info in (*model.graph.value_info, *model.graph.input):
        shape = shapes.get(info.name, [])
        if len(shape) == 3:
            shape[1:] = [
                axis.dim_value or lengths.setdefault(axis.dim_param, len(lengths) + 2)
                for axis in info.type.tensor_type.shape.dim[2:]
            ]
    return shapes


def _batch_size_from(tensor: str, graph: onnx.GraphProto) -> list[NodeProto]:
    """The graph's nodes, changed to read the batch size off `tensor`.

    The exporter reads the batch size off any input, but each half has a batch of its own.
    """
    inputs = {info.name for info in graph.input}

    def reads_batch_size(node: NodeProto) -> bool:
        span = {attribute.name: attribute.i for attribute in node.attribute}
        first_axis = (span.get("start", 0), span.get("end")) == (0, 1)
        return node.op_type == "Shape" and node.input[0] in inputs and first_axis

    return [
        helper.make_node("Shape", [tensor], node.output, end=1) if reads_batch_size(node) else node
        for node in graph.node
    ]
