"""Reading and changing an ONNX graph, and recognising the nodes that a rewrite can replace."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from demur.bundles.manifest import NoiseSite

# The attributes of a plain convolution or pooling.
PLAIN = {"dilations": [1, 1], "pads": [0] * 4, "strides": [1, 1], "auto_pad": b"NOTSET", "group": 1}


class Editor:
    """Holds a graph's remaining nodes, and new nodes that will run before them."""

    def __init__(self, graph: bytes) -> None:
        self.model = onnx.load_from_string(graph)
        self.nodes = list(self.model.graph.node)
        self.inputs = {info.name: info for info in self.model.graph.input}
        self.added: list[NodeProto] = []
        self._weights = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self._outputs = {info.name for info in self.model.graph.output}
        self._numbers = itertools.count()
        self._widen_weights()

    def _widen_weights(self) -> None:
        """Replace each float16 weight and its cast by a float32 weight."""
        for node in list(self.nodes):
            to_float = node.op_type == "Cast" and attributes(node)["to"] == TensorProto.FLOAT
            stored = self.weight(node.input[0]) if to_float else None
            if stored is not None and node.output[0] not in self._outputs:
                name = node.output[0]
                self._weights[name] = numpy_helper.from_array(stored.astype(np.float32), name)
                self.remove(node)

    def shape(self, name: str) -> list[int]:
        """An input's shape, without the batch axis. An axis that is not fixed is 0."""
        return [axis.dim_value for axis in self.inputs[name].type.tensor_type.shape.dim[1:]]

    def weight(self, name: str) -> NDArray[Any] | None:
        return numpy_helper.to_array(self._weights[name]) if name in self._weights else None

    def readers(self, name: str) -> list[NodeProto]:
        return [node for node in self.nodes if name in node.input]

    def only_reader(self, name: str) -> NodeProto | None:
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 and name not in self._outputs else None

    def remove(self, *nodes: NodeProto) -> None:
        self.nodes = [node for node in self.nodes if not any(node is gone for gone in nodes)]

    def redirect(self, name: str, replacement: str) -> None:
        for node in self.readers(name):
            node.input[:] = [replacement if read == name else read for read in node.input]

    def constant(self, values: Any, dtype: type = np.int64) -> str:
        name = f"rewritten_{next(self._numbers)}"
        self._weights[name] = numpy_helper.from_array(np.asarray(values, dtype=dtype), name)
        return name

    def add(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"rewritten_{next(self._numbers)}"
        self.added.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def halves(self, tensor: str) -> list[str]:
        """Split a tensor in two along its second axis."""
        outputs = [f"rewritten_{next(self._numbers)}" for _ in range(2)]
        self.added.append(helper.make_node("Split", [tensor], outputs, axis=1, num_outputs=2))
        return outputs

    def reshape(self, tensor: str, *axes: int | str, output: str | None = None) -> str:
        return self.add("Reshape", tensor, self.axes(*axes), output=output)

    def axes(self, *axes: int | str) -> str:
        """A shape. An axis is a number, or the name of a tensor that holds one."""
        if all(isinstance(axis, int) for axis in axes):
            return self.constant(axes)
        parts = [axis if isinstance(axis, str) else self.constant([axis]) for axis in axes]
        return self.add("Concat", *parts, axis=0)

    def declare(self, name: str, element_type: int, rank: int) -> str:
        self.inputs[name] = helper.make_tensor_value_info(name, element_type, [None] * rank)
        return name

    def finish(self) -> bytes:
        nodes = self.added + self.nodes
        used = {name for node in nodes for name in node.input}
        inputs, outputs = list(self.inputs.values()), list(self.model.graph.output)
        # Inputs and outputs no longer share one batch size, so no axis keeps its name.
        for info in (*inputs, *outputs):
            for axis in info.type.tensor_type.shape.dim:
                axis.ClearField("dim_param")
        weights = [tensor for name, tensor in self._weights.items() if name in used]
        model = helper.make_model(
            helper.make_graph(nodes, self.model.graph.name, inputs, outputs, weights),
            opset_imports=self.model.opset_import,
            ir_version=self.model.ir_version,
        )
        return bytes(model.SerializeToString())


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def site_of(
    editor: Editor, node: NodeProto | None, sites: Mapping[str, NoiseSite], shape: list[int]
) -> NoiseSite | None:
    """The site whose mask `node` applies to every unit of a map of that shape."""
    if node is None or node.op_type != "Mul":
        return None
    site = next((sites[name] for name in node.input if name in sites), None)
    return site if site and list(site.shape) == shape and editor.only_reader(site.input) else None


def _is_plain(node: NodeProto, **expected: list[int]) -> bool:
    found = PLAIN | attributes(node)
    return all(found.get(name) == value for name, value in (PLAIN | expected).items())


def as_pooling(node: NodeProto | None, height: int, width: int) -> NodeProto | None:
    """`node`, if it takes the maximum of 2 by 2 windows that tile the map."""
    if node is None or node.op_type != "MaxPool" or height % 2 or width % 2 or len(node.output) > 1:
        return None
    return node if _is_plain(node, kernel_shape=[2, 2], strides=[2, 2]) else None


def plain_kernel(editor: Editor, node: NodeProto | None) -> NDArray[np.float32] | None:
    """The weights of a convolution that has no padding, stride, dilation or groups."""
    if node is None or node.op_type != "Conv" or not _is_plain(node):
        return None
    stored = all(editor.weight(name) is not None for name in node.input[2:] if name)
    return editor.weight(node.input[1]) if stored else None
