"""A bundle's plain pass in torch, since ONNX Runtime gives no gradients.

It knows the operators of the networks that `demur train` makes from scratch, and of `resnet`.
"""

import operator

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

from demur.bundles import HEAD, TRUNK
from demur.runtime.trunk import PIXELS

PLAIN = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.truediv}
OPERATORS = {name: lambda _, a, b, apply=apply: apply(a, b) for name, apply in PLAIN.items()} | {
    "Cast": lambda _, x: x.float(),
    "Constant": lambda given: as_tensor(given["value"]),
    "Conv": lambda given, x, weights, bias=None: functional.conv2d(
        x, weights, bias, given["strides"], given["pads"][:2], given["dilations"], given["group"]
    ),
    "Gemm": lambda given, x, weights, bias: x @ (weights.T if given["transB"] else weights) + bias,
    "Identity": lambda _, x: x,
    "MaxPool": lambda given, x: functional.max_pool2d(
        x, given["kernel_shape"], given["strides"], given["pads"][:2]
    ),
    "ReduceMean": lambda given, x, axes: x.mean(axes.tolist(), bool(given.get("keepdims", 1))),
    "Relu": lambda _, x: x.relu(),
    "Reshape": lambda _, x, shape: x.reshape(shape.tolist()),
}


def as_tensor(stored):
    return torch.tensor(numpy_helper.to_array(stored))


def as_planes(pixels):
    return torch.tensor(np.array(pixels)).permute(0, 3, 1, 2).float()


class PlainNetwork:
    """From (N, C, H, W) values in 0 to 255, to logits."""

    def __init__(self, bundle):
        self._graphs = [onnx.load_from_string(bundle.read(name)).graph for name in (TRUNK, HEAD)]
        self._weights = [{w.name: as_tensor(w) for w in g.initializer} for g in self._graphs]
        self._masks = {site.input: torch.tensor(1.0) for site in bundle.manifest.noise}

    def __call__(self, planes):
        shared = [each.name for each in self._graphs[1].input if each.name not in self._masks]
        activations = self._run(0, {PIXELS: planes / 255}, shared)
        return self._run(1, activations | self._masks, ["logits"])["logits"]

    def _run(self, number, inputs, outputs):
        values, needed, nodes = self._weights[number] | inputs, set(outputs), []
        for node in reversed(self._graphs[number].node):
            if node.output[0] in needed:
                nodes.append(node)
                needed.update(node.input)
        for node in reversed(nodes):
            given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            values[node.output[0]] = OPERATORS[node.op_type](given, *map(values.get, node.input))
        return {name: values[name] for name in outputs}


def checked_network(model, pixels):
    network = PlainNetwork(model.bundle)
    served = model.source.begin(pixels).plain()[:, 0]
    np.testing.assert_allclose(network(as_planes(pixels)), served, atol=1e-3, rtol=1e-3)
    return network
