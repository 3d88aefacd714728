"""Draws for a segmentation network. Each adds to the plain logits a change in the last layer."""

from onnx import TensorProto

from demur_training.make.graphs.builder import Builder
from demur_training.make.importing import assembly
from demur_training.make.importing.assembly import LAYER_INPUT, MASK, Ending
from demur_training.make.importing.laplace import Curvature
from demur_training.make.importing.network import LOGITS
from demur_training.make.importing.segmentation.last_convolution import LastConvolution

MEAN, DEVIATIONS = "mean_logits", "deviations"
GRID, COARSE_GRID = ("rows", "columns"), ("layer_rows", "layer_columns")


def dropout_draws(layer: LastConvolution, samples: int) -> Ending:
    """Whole channels are dropped, since neighbouring pixels would make up for single ones."""
    trunk, head, (classes, width) = Builder("draws"), Builder("head"), layer.kernel.shape[:2]
    trunk.add("Cast", layer.tensor, output=LAYER_INPUT, to=TensorProto.FLOAT)
    lost = head.add("Mul", LAYER_INPUT, head.add("Sub", MASK, head.constant(1)))
    change = head.add("Conv", lost, head.constant(layer.kernel), **layer.attributes)
    _add_to_mean(trunk, head, layer, change)
    outputs = {MEAN: (classes, *GRID), LAYER_INPUT: (width, *COARSE_GRID)}
    return Ending("dropout", samples, trunk, outputs, head, assembly.dropout_mask(width, 1, 1))


def laplace_draws(
    layer: LastConvolution, curvature: Curvature, prior: float, samples: int
) -> Ending:
    """Each pixel's logits get the posterior's distribution, from noise that all pixels share."""
    of_weights, of_biases = curvature.variances(prior)
    trunk, head, classes = Builder("draws"), Builder("head"), len(of_biases)
    inputs = trunk.add("Cast", layer.tensor, to=TensorProto.FLOAT)
    along_axes = trunk.add("Conv", inputs, trunk.constant(curvature.input_axes.T[..., None, None]))
    squares = trunk.add("Mul", along_axes, along_axes)
    kernel = trunk.constant(of_weights.T[..., None, None])
    trunk.add(
        "Sqrt", trunk.add("Conv", squares, kernel, trunk.constant(of_biases)), output=DEVIATIONS
    )
    noise = head.add("Mul", head.add("Sub", MASK, head.constant(1)), DEVIATIONS)
    change = head.add("Conv", noise, head.constant(curvature.output_axes[..., None, None]))
    _add_to_mean(trunk, head, layer, change)
    outputs = {MEAN: (classes, *GRID), DEVIATIONS: (classes, *COARSE_GRID)}
    return Ending("laplace", samples, trunk, outputs, head, assembly.unit_noise(classes, 1, 1))


def _add_to_mean(trunk: Builder, head: Builder, layer: LastConvolution, change: str) -> None:
    if layer.enlarges_alike:
        mean = trunk.add("Cast", layer.output, to=TensorProto.FLOAT)
        if layer.gives_one_number:
            mean = trunk.add("Concat", trunk.add("Mul", mean, trunk.constant(0)), mean, axis=1)
    else:
        mean = LOGITS
        sizes = head.add("Shape", MEAN)
        change = head.add("Resize", change, "", "", sizes, mode="linear")
    trunk.add("Identity", mean, output=MEAN)
    head.add("Add", MEAN, change, output=LOGITS)
