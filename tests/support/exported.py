"""One small classifier, written to ONNX in the many ways that exporters do.

It names the strongest colour channel, like the toy bundle, through a convolution and a last layer.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper
from scipy import special

from demur_training.graphs.builder import Builder

SIDE, WIDTH = 8, 12
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_generator = np.random.default_rng(0)
KERNEL = np.tile(np.eye(3), (WIDTH // 3, 1)) + _generator.normal(0, 0.05, (WIDTH, 3))
WEIGHTS = 2 * np.tile(np.eye(3), (WIDTH // 3, 1)) + _generator.normal(0, 0.1, (WIDTH, 3))
BIAS = np.array([0.1, -0.2, 0.1])


def hidden(pixels, normalised=False):
    values = (pixels / 255 - MEAN) / STD if normalised else pixels / 255
    return np.maximum(values @ KERNEL.T, 0).mean(axis=(1, 2))


def probabilities(pixels, normalised=False, classes=3):
    logits = hidden(pixels, normalised) @ WEIGHTS + BIAS
    if classes == 2:
        return np.column_stack([special.expit(-logits[:, 0]), special.expit(logits[:, 0])])
    return special.softmax(logits, axis=1)


def write_onnx(
    path,
    *,
    channels_last=False,
    takes="unit",
    layer="gemm",
    ending=None,
    batch="N",
    flatten_to=-1,
    side=SIDE,
    opset=17,
    outputs=("scores",),
    metadata=None,
    external=False,
):
    graph, values = Builder("t"), "pixels"
    if takes == "uint8":
        values = graph.add("Cast", values, to=TensorProto.FLOAT)
    if takes in ("uint8", "bytes"):
        values = graph.add("Mul", values, graph.constant(1 / 255))
    if takes == "float16":
        values = graph.add("Cast", values, to=TensorProto.FLOAT)
    if channels_last:
        values = graph.add("Transpose", values, perm=[0, 3, 1, 2])
    kernel = KERNEL[:, ::-1] if takes == "bgr" else KERNEL
    maps = graph.add("Relu", graph.add("Conv", values, graph.constant(kernel[..., None, None])))
    graph.add("Identity", maps, output="maps")
    pooled = graph.add("GlobalAveragePool", maps)
    flat = graph.reshape(pooled, flatten_to, WIDTH, output="embedding")
    classes = 1 if layer == "one number" else 3
    weights, bias = WEIGHTS[:, :classes], graph.constant(BIAS[:classes])
    if layer == "matmul":
        logits = graph.add("Add", graph.add("MatMul", flat, graph.constant(weights)), bias)
    elif layer == "conv":
        logits = graph.add("Conv", pooled, graph.constant(weights.T[..., None, None]), bias)
    else:
        logits = graph.add("Gemm", flat, graph.constant(weights.T / 2), bias, transB=1, alpha=2.0)
    graph.add("Identity", logits, output="logits")
    if ending == "spelled out":
        powers = graph.add("Exp", logits)
        graph.add("Div", powers, graph.add("ReduceL1", powers, axes=[1]), output="scores")
    elif ending == "squashed":
        graph.add("Mul", graph.add("Tanh", logits), graph.constant(5), output="scores")
    else:
        graph.add(ending or "Identity", logits, output="scores")

    kind = {"uint8": TensorProto.UINT8, "float16": TensorProto.FLOAT16}.get(
        takes, TensorProto.FLOAT
    )
    shape = [batch, side, side, 3] if channels_last else [batch, 3, side, side]
    inputs = [helper.make_tensor_value_info("pixels", kind, shape)]
    if opset < 9:
        inputs += [
            helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in graph.weights
        ]
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "exported", inputs, ends, graph.weights),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=3 if opset < 9 else 8,
    )
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path, save_as_external_data=external, location="weights", size_threshold=100)
    return path
