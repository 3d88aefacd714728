"""Storing weights at half the size, where that changes none of them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# Smaller tensors are not worth a node of their own.
FEWEST_VALUES = 2**16


def narrow_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Each is cast back at the start of the graph, which ONNX Runtime does once, at load."""
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        if values.dtype != np.float32 or values.size < FEWEST_VALUES:
            continue
        with np.errstate(over="ignore"):
            narrow = values.astype(np.float16)
        if (narrow == values).all():
            name, stored = tensor.name, f"{tensor.name}.float16"
            tensor.CopyFrom(numpy_helper.from_array(narrow, stored))
            model.graph.node.insert(
                0, helper.make_node("Cast", [stored], [name], to=TensorProto.FLOAT)
            )
    return model
