"""Adding nodes to a graph, and cutting a part out of one."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper


class Builder:
    """Collects nodes and their weights. New tensors get names that start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []
        self._names = (f"{prefix}_{number}" for number in itertools.count())

    def add(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or next(self._names)
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, values: ArrayLike, dtype: type = np.float32) -> str:
        name = next(self._names)
        self.weights.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def reshape(self, tensor: str, *shape: int, output: str | None = None) -> str:
        return self.add("Reshape", tensor, self.constant(shape, np.int64), output=output)


def float_tensor(name: str, *shape: int | str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def tensors_read(node: NodeProto) -> Iterator[str]:
    """A node's inputs, and all that its branches and loop bodies read."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from tensors_read(inner)


def values_read(node: NodeProto) -> Sequence[str]:
    return () if node.op_type in ("Shape", "Size") else node.input


def descendants(nodes: Sequence[NodeProto], origins: set[str]) -> set[str]:
    """The tensors whose values depend on those of `origins`, and these themselves."""
    reached = set(origins)
    for node in nodes:
        if reached.intersection(values_read(node)):
            reached.update(node.output)
    return reached


def needed_nodes(
    nodes: Sequence[NodeProto], outputs: Sequence[str], given: Collection[str]
) -> list[NodeProto]:
    """The nodes that compute `outputs` from the `given` tensors, in their order."""
    wanted = {name for name in outputs if name not in given}
    kept = []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            kept.append(node)
            wanted.update(name for name in tensors_read(node) if name not in given)
    return kept[::-1]


def cut_model(
    whole: onnx.ModelProto,
    nodes: Sequence[NodeProto],
    inputs: Sequence[ValueInfoProto],
    outputs: Sequence[ValueInfoProto],
    new_weights: Sequence[TensorProto] = (),
) -> onnx.ModelProto:
    """A model that holds just what leads from `inputs` to `outputs`, with the opsets of `whole`."""
    nodes = needed_nodes(nodes, [info.name for info in outputs], {info.name for info in inputs})
    used = {name for node in nodes for name in tensors_read(node)}
    model = onnx.ModelProto(
        # Before version 4, every weight had to be listed as an input too.
        ir_version=max(whole.ir_version, 4),
        opset_import=whole.opset_import,
        functions=whole.functions,
        producer_name="demur",
        graph=helper.make_graph(nodes, "demur", inputs, outputs),
    )
    weights = (*whole.graph.initializer, *new_weights)
    model.graph.initializer.extend(tensor for tensor in weights if tensor.name in used)
    return model
