"""A bundle's own weights as the ordinary networks that the peers run."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import nn

from demur.runtime.rewrites.editor import attributes


def chain_of(bundle):
    """The nodes from pixels to logits of a network, and its weights."""
    graphs = [
        onnx.load_from_string(bundle.read(f"{part}.onnx")).graph for part in ("trunk", "head")
    ]
    nodes = [
        node
        for graph in graphs
        for node in graph.node
        if not node.output[0].startswith("features")
        and node.op_type not in ("Identity", "Shape", "Concat", "Cast")
    ]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}
    for cast in (node for graph in graphs for node in graph.node if node.op_type == "Cast"):
        weights[cast.output[0]] = weights[cast.input[0]].astype(np.float32)
    return nodes, weights


class _Arithmetic(nn.Module):
    def __init__(self, operation, operand):
        super().__init__()
        self.operation = operation
        self.register_buffer("operand", operand)

    def forward(self, values):
        return self.operation(values, self.operand)


class _Add(nn.Module):
    def forward(self, first, second):
        return first + second


class _Network(nn.Module):
    """Each layer takes the output of the one before it, except around a residual branch."""

    def __init__(self, layers, nodes):
        super().__init__()
        self.layers = nn.ModuleList(layers)
        makers = {node.output[0]: number for number, node in enumerate(nodes)}
        self.sources = [
            [makers.get(name, number - 1) for name in node.input[: 1 + (node.op_type == "Add")]]
            for number, node in enumerate(nodes)
        ]
        self.last_use = {made: n for n, sources in enumerate(self.sources) for made in sources}

    def forward(self, pixels):
        values = {-1: pixels}
        for number, (layer, sources) in enumerate(zip(self.layers, self.sources, strict=True)):
            values[number] = layer(
                *(values.pop(s) if self.last_use[s] == number else values[s] for s in sources)
            )
        return values[number]


def torch_network(bundle):
    nodes, weights = chain_of(bundle)
    rates = iter(site.rate for site in bundle.manifest.noise)
    layers = []
    for node in nodes:
        given = [torch.tensor(weights[name]) for name in node.input[1:] if name in weights]
        options = attributes(node)
        match node.op_type:
            case "Sub" | "Div":
                layer = _Arithmetic(getattr(torch, node.op_type.lower()), given[0])
            case "Conv":
                outputs, inputs, side, _ = given[0].shape
                stride, padding = options["strides"][0], options["pads"][0]
                layer = nn.Conv2d(inputs, outputs, side, stride, padding, bias=len(given) > 1)
            case "Gemm":
                layer = nn.Linear(*reversed(given[0].shape))
            case "BatchNormalization":
                layer = nn.BatchNorm2d(len(given[0]), options["epsilon"])
            case "Mul":
                layer = nn.Dropout(next(rates))
            case "MaxPool":
                sizes = (options[name][0] for name in ("kernel_shape", "strides", "pads"))
                layer = nn.MaxPool2d(*sizes, ceil_mode=bool(options.get("ceil_mode")))
            case other:
                plain = {"Relu": nn.ReLU(), "ReduceMean": nn.AdaptiveAvgPool2d(1)}
                layer = (plain | {"Reshape": nn.Flatten(), "Add": _Add()})[other]
        for tensor, value in zip(layer.state_dict().values(), given, strict=False):
            tensor.copy_(value)
        layers.append(layer)
    return _Network(layers, nodes).eval().requires_grad_(False)


def flops(network, samples):
    """Twice the multiplications of the plain convolutions and dense layers: (trunk, all heads)."""
    outputs, counts, in_head = {}, [0, 0], False
    for layer in network.layers:
        layer.register_forward_hook(lambda layer, _, output: outputs.update({layer: output}))
    network(torch.zeros(1, 3, 32, 32))
    for layer, values in outputs.items():
        in_head |= isinstance(layer, nn.Dropout)
        if isinstance(layer, nn.Conv2d | nn.Linear):
            counts[in_head] += 2 * layer.weight[0].numel() * values.numel()
    return counts[0], counts[1] * samples


def session_with_dropout(bundle, threads, device):
    """For a network without branches."""
    nodes, weights = chain_of(bundle)
    rates = iter(site.rate for site in bundle.manifest.noise)
    weights["on"] = np.array(True)
    chain, flowing = [], "pixels"
    for number, node in enumerate(nodes):
        operator, inputs, options = node.op_type, node.input[1:], attributes(node)
        if operator == "Mul":
            weights[f"rate_{number}"] = np.array(next(rates), np.float32)
            operator, inputs = "Dropout", [f"rate_{number}", "on"]
        elif operator == "Reshape":
            operator, inputs, options = "Flatten", [], {}
        chain.append(helper.make_node(operator, [flowing, *inputs], [f"{number}"], **options))
        flowing = f"{number}"
    used = {name for node in chain for name in node.input}
    graph = helper.make_graph(
        chain,
        "tiled",
        [helper.make_tensor_value_info("pixels", onnx.TensorProto.FLOAT, [100, 3, 32, 32])],
        [helper.make_tensor_value_info(flowing, onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if name in used],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(
        model.SerializeToString(),
        options,
        [f"{device.upper()}ExecutionProvider"],
        disabled_optimizers=["EliminateDropout"],
    )
