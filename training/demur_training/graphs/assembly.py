"""Writing an imported network as a bundle, with each way of getting draws from it.

Laplace and dropout become a head that takes a mask, so they are served like a trained network's
noise. SGLD's samples, and the one answer of a network without draws, are outputs of the trunk.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from demur.bundles import HEAD, TRUNK, Bundle, NoiseSite
from demur.core.arrays import Floats
from demur.runtime.draws.stored import ALL_DRAWS, PLAIN_DRAW
from demur.runtime.trunk import FEATURES
from demur_training.graphs.builder import Builder, cut_model, float_tensor
from demur_training.graphs.features import Shapes, add_features, float_shapes
from demur_training.graphs.laplace import Curvature, Matrix
from demur_training.graphs.last_layer import LastLayer
from demur_training.graphs.network import LOGITS, Network
from demur_training.writing import add_reference, write_bundle

DROPOUT_RATE = 0.1
# A Gaussian mask of this rate has mean 1 and variance 1.
UNIT_VARIANCE_RATE = 0.5
MASK = "mask"
# Of a variance, which is as much as float32 can tell.
NEGLIGIBLE_NARROWING = 1e-7
# The last layer's input, as (N, D) float32.
LAYER_INPUT = "last_layer_input"
Outputs = Mapping[str, tuple[int | str, ...]]
EMPTY_MODEL = onnx.ModelProto(ir_version=8, opset_import=[helper.make_opsetid("", 18)])


@dataclass
class DrawNodes:
    """What is added to the network: nodes in the trunk, their outputs, and perhaps a head."""

    method: str
    samples: int
    trunk: Builder = field(default_factory=lambda: Builder("draws"))
    # Each output's shape for one image.
    outputs: Outputs = field(default_factory=dict)
    head: Builder | None = None
    mask: NoiseSite | None = None
    # How the task is to read these draws, as in the manifest.
    task_settings: Mapping[str, Any] = field(default_factory=dict)


def dropout_mask(*shape: int) -> NoiseSite:
    return NoiseSite(
        input=MASK, target="units", distribution="bernoulli", rate=DROPOUT_RATE, shape=shape
    )


def unit_noise(*shape: int) -> NoiseSite:
    return NoiseSite(
        input=MASK, target="units", distribution="gaussian", rate=UNIT_VARIANCE_RATE, shape=shape
    )


def no_draws(shape: tuple[int | str, ...], answer: str = LOGITS) -> DrawNodes:
    """The nodes that give the tensor `answer`, of `shape` for an image, as the only draw."""
    draws = DrawNodes(
        "none", samples=1, outputs=dict.fromkeys((ALL_DRAWS, PLAIN_DRAW), (1, *shape))
    )
    trunk = draws.trunk
    axes = trunk.constant(range(1, len(shape) + 1), np.int64)
    lengths = trunk.add("Gather", trunk.add("Shape", answer), axes)
    one_draw = trunk.add("Concat", trunk.constant([-1, 1], np.int64), lengths, axis=0)
    for name in draws.outputs:
        trunk.add("Reshape", answer, one_draw, output=name)
    return draws


def sgld_draws(changes: Matrix) -> DrawNodes:
    """The nodes that give a draw for each of (T, D + 1, K) changes to the last layer."""
    samples, _, classes = changes.shape
    draws = DrawNodes(
        "sgld", samples, outputs={ALL_DRAWS: (samples, classes), PLAIN_DRAW: (1, classes)}
    )
    trunk, side_by_side = draws.trunk, changes.transpose(1, 0, 2).reshape(-1, samples * classes)
    shift = trunk.add(
        "Gemm", LAYER_INPUT, trunk.constant(side_by_side[:-1]), trunk.constant(side_by_side[-1])
    )
    plain = trunk.reshape(LOGITS, -1, 1, classes, output=PLAIN_DRAW)
    trunk.add("Add", trunk.reshape(shift, -1, samples, classes), plain, output=ALL_DRAWS)
    return draws


def dropout_draws(layer: LastLayer, samples: int) -> DrawNodes:
    width, head = len(layer.weights), Builder("head")
    kept = head.add("Mul", LAYER_INPUT, MASK)
    head.add("Gemm", kept, head.constant(layer.weights), head.constant(layer.bias), output=LOGITS)
    mask = dropout_mask(width)
    return DrawNodes("dropout", samples, outputs={LAYER_INPUT: (width,)}, head=head, mask=mask)


def laplace_draws(
    curvature: Curvature, prior: float, samples: int, answer: str = LOGITS
) -> DrawNodes:
    of_weights, of_biases = curvature.variances(prior)
    trunk = Builder("draws")
    squares, of_squares = _squares_along_axes(trunk, curvature.input_axes, of_weights, prior)
    variances = trunk.add("Gemm", squares, trunk.constant(of_squares), trunk.constant(of_biases))
    return gaussian_draws(trunk, answer, variances, curvature.output_axes, samples)


def gaussian_draws(
    trunk: Builder, answer: str, variances: str, axes: Floats, samples: int
) -> DrawNodes:
    """The trunk gives the logits' mean and their deviations along `axes`. The head adds noise."""
    head, shape = Builder("head"), (axes.shape[1],)
    deviations = trunk.add("Sqrt", variances, output="deviations")
    mean = trunk.add("Identity", answer, output="mean_logits")

    noise = head.add("Mul", head.add("Sub", MASK, head.constant(1)), deviations)
    head.add("Gemm", noise, head.constant(axes.T), mean, output=LOGITS)
    outputs = {mean: (len(axes),), deviations: shape}
    return DrawNodes("laplace", samples, trunk, outputs, head, unit_noise(*shape))


def _squares_along_axes(
    trunk: Builder, axes: Floats, variances: Floats, prior: float
) -> tuple[str, Floats]:
    """The squares of the layer's input along its axes, and the variances that weigh them.

    N images narrow at most N axes. The rest have the prior's variance, so one sum stands for them.
    """
    narrowed = variances.min(axis=1) * prior < 1 - NEGLIGIBLE_NARROWING
    if not 0 < 2 * narrowed.sum() < len(narrowed):
        along = trunk.add("MatMul", LAYER_INPUT, trunk.constant(axes))
        return trunk.add("Mul", along, along), variances
    along = trunk.add("MatMul", LAYER_INPUT, trunk.constant(axes[:, narrowed]))
    within = trunk.add("MatMul", along, trunk.constant(axes[:, narrowed].T))
    rest = trunk.add("Sub", LAYER_INPUT, within)
    summed = trunk.add(
        "MatMul", trunk.add("Mul", rest, rest), trunk.constant(np.ones((len(axes), 1)))
    )
    squares = trunk.add("Concat", trunk.add("Mul", along, along), summed, axis=1)
    return squares, np.vstack([variances[narrowed], np.full(variances.shape[1], 1 / prior)])


class Assembler:
    """A network with the features that tell unfamiliar images, ready to be given its draws."""

    def __init__(self, network: Network, layer: LastLayer | None) -> None:
        self._network, self._builder = network, Builder(FEATURES)
        self._layer_width = len(layer.weights) if layer else 0
        shapes, deepest = _tensor_shapes(network), LOGITS
        if layer:
            floats = self._builder.add("Cast", layer.tensor, to=TensorProto.FLOAT)
            deepest = self._builder.add("Flatten", floats, output=LAYER_INPUT)
        deepest_shape = (self._layer_width,) if layer else network.answer_shape
        # Only the number of a map's channels matters, and that it is larger than one pixel.
        shapes[deepest] = [axis if isinstance(axis, int) else 2 for axis in deepest_shape]
        self.feature_groups = add_features(
            self._builder, network.graph.graph.node, [deepest], shapes
        )

    def write_for_measuring(self, folder: Path) -> Bundle:
        """A bundle without draws whose features are followed by the last layer's whole input."""
        draws, nodes = no_draws(self._network.answer_shape), list(self._builder.nodes)
        if self._layer_width:
            nodes[-1] = helper.make_node(
                "Concat", [*nodes[-1].input, LAYER_INPUT], [FEATURES], axis=1
            )
        return self._write(
            folder, draws, nodes, sum(self.feature_groups) + self._layer_width, {}, 0
        )

    def write(
        self, folder: Path, draws: DrawNodes, files: Mapping[str, bytes], seed: int
    ) -> Bundle:
        return self._write(
            folder, draws, self._builder.nodes, sum(self.feature_groups), files, seed
        )

    def _write(
        self,
        folder: Path,
        draws: DrawNodes,
        feature_nodes: Sequence[onnx.NodeProto],
        width: int,
        files: Mapping[str, bytes],
        seed: int,
    ) -> Bundle:
        network, graph = self._network, self._network.graph.graph
        outputs = [float_tensor(name, "batch", *shape) for name, shape in draws.outputs.items()]
        graphs = {
            TRUNK: cut_model(
                network.graph,
                [*graph.node, *feature_nodes, *draws.trunk.nodes],
                graph.input,
                [*outputs, *network.further_outputs, float_tensor(FEATURES, "batch", width)],
                self._builder.weights + draws.trunk.weights,
            ).SerializeToString()
        }
        fields: dict[str, Any] = {"draws": "stored", "noise": ()}
        if draws.head and draws.mask:
            inputs = [*outputs, float_tensor(MASK, "batch", *draws.mask.shape)]
            logits = float_tensor(LOGITS, "batch", *network.answer_shape)
            head = cut_model(EMPTY_MODEL, draws.head.nodes, inputs, [logits], draws.head.weights)
            graphs[HEAD], fields = head.SerializeToString(), {"noise": (draws.mask,)}
        bundle = write_bundle(
            folder,
            graphs | dict(files),
            task=network.task,
            error_limit=network.error_limit,
            task_settings=draws.task_settings,
            classes=network.classes,
            preprocessing=network.preprocessing,
            method=draws.method,
            samples=draws.samples,
            seed=seed,
            feature_groups=self.feature_groups,
            **fields,
        )
        del graphs
        return add_reference(bundle)


def _tensor_shapes(network: Network) -> Shapes:
    """The shape of each float tensor, for an input of the largest size."""
    height, width, channels = network.preprocessing.shape
    pixels, declared = network.graph.graph.input[0], onnx.ValueInfoProto()
    declared.CopyFrom(pixels)
    # Changed in place and back, since a copy of the graph would double the memory.
    pixels.CopyFrom(
        float_tensor(pixels.name, network.fixed_batch or "batch", channels, height, width)
    )
    shapes = float_shapes(onnx.shape_inference.infer_shapes(network.graph))
    pixels.CopyFrom(declared)
    # A detector convolves the list of its candidates too, which is no map of the image.
    longest = max(height, width)
    return {name: shape for name, shape in shapes.items() if max(shape[2:], default=0) <= longest}
