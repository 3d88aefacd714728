"""A faster form of a softmax across planes, such as the one that gives a YOLO detector's edges.

On a CPU, ONNX Runtime moves that axis to the end and back, and works through one short row at a
time. Spelled out, each step runs along whole planes, in a fifth of the time.
"""

import onnx
from onnx import NodeProto, helper

from demur.runtime.rewrites.editor import attributes

# Before it, a softmax also covers all the later axes.
OLDEST_OPSET = 13
MAXIMUM_TAKES_AXES_FROM = 18


def spell_out_softmax(graph: bytes) -> bytes:
    # Parsing copies the weights, which most networks can be spared.
    if b"Softmax" not in graph:
        return graph
    model = onnx.load_from_string(graph)
    nodes = model.graph.node
    opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    # A transposition tells the rank, and so whether an axis is the last.
    orders = {n.output[0]: attributes(n).get("perm", ()) for n in nodes if n.op_type == "Transpose"}
    places = [
        place
        for place, node in enumerate(nodes)
        if node.op_type == "Softmax"
        and 0 <= attributes(node).get("axis", -1) < len(orders.get(node.input[0], ())) - 1
    ]
    if opset < OLDEST_OPSET or not places:
        return graph
    for place in reversed(places):
        for step in reversed(_steps(nodes.pop(place), opset)):
            nodes.insert(place, step)
    return bytes(model.SerializeToString())


def _steps(softmax: NodeProto, opset: int) -> list[NodeProto]:
    (values,), (shares,), axis = softmax.input, softmax.output, attributes(softmax)["axis"]
    axes, largest, shifted, powers, total = (f"{shares}/rewritten_{n}" for n in range(5))
    return [
        helper.make_node("Constant", [], [axes], value_ints=[axis]),
        helper.make_node("ReduceMax", [values, axes], [largest])
        if opset >= MAXIMUM_TAKES_AXES_FROM
        else helper.make_node("ReduceMax", [values], [largest], axes=[axis]),
        helper.make_node("Sub", [values, largest], [shifted]),
        helper.make_node("Exp", [shifted], [powers]),
        helper.make_node("ReduceSum", [powers, axes], [total]),
        helper.make_node("Div", [powers, total], [shares]),
    ]
