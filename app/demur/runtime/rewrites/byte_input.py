"""Has the trunk take an image's own bytes, a quarter of the size of the floats made from them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BYTES = "pixel_bytes"


def take_bytes(trunk: bytes) -> bytes:
    """Its one input becomes (N, H, W, C) bytes, in place of (N, C, H, W) in [0, 1]."""
    model = onnx.load_from_string(trunk)
    graph, floats = model.graph, model.graph.input[0]
    axes = [axis.dim_value or axis.dim_param or None for axis in floats.type.tensor_type.shape.dim]
    steps = [
        helper.make_node("Cast", [BYTES], [f"{BYTES}_cast"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", [f"{BYTES}_cast"], [f"{BYTES}_planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Div", [f"{BYTES}_planes", f"{BYTES}_white"], [floats.name]),
    ]
    for place, step in enumerate(steps):
        graph.node.insert(place, step)
    graph.initializer.append(numpy_helper.from_array(np.array(255, np.float32), f"{BYTES}_white"))
    shape = [axes[axis] for axis in (0, 2, 3, 1)]
    floats.CopyFrom(helper.make_tensor_value_info(BYTES, TensorProto.UINT8, shape))
    return bytes(model.SerializeToString())
