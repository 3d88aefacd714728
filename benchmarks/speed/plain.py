"""A bundle's own weights as the ordinary networks that the peers run."""

import copy

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import nn

from demur.runtime.rewrites.editor import attributes
from demur.runtime.threads import usable_cores

LAYOUTS = {"": torch.contiguous_format, ", channels last": torch.channels_last}
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


def graphs_of(bundle):
    return [onnx.load_from_string(bundle.read(f"{part}.onnx")).graph for part in ("trunk", "head")]


def chain_of(graphs):
    """The nodes from pixels to logits of a network, and its weights."""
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
    """Its trunk and then its head, which starts with dropout."""
    nodes, weights = chain_of(graphs_of(bundle))
    layers = _layers(nodes, weights, iter(site.rate for site in bundle.manifest.noise))
    cut = [node.op_type for node in nodes].index("Mul")
    parts = _Network(layers[:cut], nodes[:cut]), _Network(layers[cut:], nodes[cut:])
    return nn.Sequential(*parts).eval().requires_grad_(False)


def torch_classifier(path, dropout=0.0):
    """From an ONNX file: its backbone, any dropout, and its last layer."""
    nodes, weights = chain_of([onnx.load(path).graph])
    *layers, last = _layers(nodes, weights, iter(()))
    noise = [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(_Network(layers, nodes[:-1]), *noise, last).eval()


def sampler(network, device, layout, run):
    """A function from one image's (H, W, C) bytes to what `run` makes of it, on the host."""
    network = network.to(device, memory_format=layout)

    @torch.no_grad()
    def call(pixels):
        image = torch.from_numpy(pixels).to(device).permute(2, 0, 1)[None] / 255
        return run(network, image.contiguous(memory_format=layout)).cpu()

    return call


def tiled_in_torch(network, device, samples):
    """In each layout: copies of the image go through the whole network, with its dropout on."""

    def tiled(network, image):
        return network(torch.cat([image] * samples))

    for layer in network.modules():
        layer.training = isinstance(layer, nn.Dropout)
    return {
        f"tiled in torch{suffix}": sampler(copy.deepcopy(network), device, layout, tiled)
        for suffix, layout in LAYOUTS.items()
    }


def _layers(nodes, weights, rates):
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
                plain = {"Relu": nn.ReLU(inplace=True), "ReduceMean": nn.AdaptiveAvgPool2d(1)}
                layer = (plain | {"Reshape": nn.Flatten(), "Add": _Add()})[other]
        for tensor, value in zip(layer.state_dict().values(), given, strict=False):
            tensor.copy_(value)
        layers.append(layer)
    return layers


def flops(network, samples):
    """Twice the multiplications of the plain convolutions and dense layers: (trunk, all heads)."""
    outputs, counts, in_head = {}, [0, 0], False
    for layer in network.modules():
        layer.register_forward_hook(lambda layer, _, output: outputs.update({layer: output}))
    network(torch.zeros(1, 3, 32, 32))
    for layer, values in outputs.items():
        in_head |= isinstance(layer, nn.Dropout)
        if isinstance(layer, nn.Conv2d | nn.Linear):
            counts[in_head] += 2 * layer.weight[0].numel() * values.numel()
    return counts[0], counts[1] * samples


def session(model, device, **options):
    """ONNX Runtime as it comes, with Demur's number of threads."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = usable_cores()
    providers = [f"{device.upper()}ExecutionProvider"]
    return onnxruntime.InferenceSession(model, settings, providers, **options)


def without_noise(bundle, device):
    """A function from planes to logits, which computes neither draws nor features."""
    trunk, head = (onnx.load_from_string(bundle.read(f"{part}.onnx")) for part in ("trunk", "head"))
    trunk.graph.output.remove(next(each for each in trunk.graph.output if each.name == "features"))
    names = [each.name for each in trunk.graph.output]
    trunk, head = (session(each.SerializeToString(), device) for each in (trunk, head))
    ones = {site.input: np.ones((1, *site.shape), np.float32) for site in bundle.manifest.noise}
    return lambda planes: head.run(
        None, dict(zip(names, trunk.run(None, {"pixels": planes}), strict=True)) | ones
    )[0]


def session_with_dropout(bundle, device):
    """For a network without branches."""
    nodes, weights = chain_of(graphs_of(bundle))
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
    return session(model.SerializeToString(), device, disabled_optimizers=["EliminateDropout"])
