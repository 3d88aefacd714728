"""Draws for an imported segmentation network: changes to its last convolution."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from demur.bundles import Bundle
from demur.core.settings import Settings
from demur.images import IGNORED, cut_tiles
from demur.runtime.session import Session, open_session
from demur.runtime.trunk import PIXELS
from demur_training.data import Dataset, Split
from demur_training.data.copies import Floats
from demur_training.data.dataset import Rows
from demur_training.data.dealing import SplitData, some_rows
from demur_training.graphs import assembly
from demur_training.graphs.assembly import LAYER_INPUT, MASK, DrawNodes
from demur_training.graphs.builder import Builder, cut_model
from demur_training.graphs.importer import (
    Importer,
    Measured,
    check_finite,
    describe_prior,
    near_chance_advice,
)
from demur_training.graphs.laplace import Curvature, Matrix, fit_prior
from demur_training.graphs.network import LOGITS, Network
from demur_training.options import ImportOptions
from demur_training.progress import progress
from demur_training.tasks.segmentation.outputs import (
    LastConvolution,
    find_last_convolution,
    gives_maps,
    read_maps,
)

# The pixels of one image are far from independent, so more would only overstate the evidence.
PIXELS_AN_IMAGE = 64
MOST_IMAGES = 500
USUAL_MIN_DICE = 0.8
MEAN, DEVIATIONS = "mean_logits", "deviations"
GRID, COARSE_GRID = ("rows", "columns"), ("layer_rows", "layer_columns")


class Segmenter(Importer):
    in_tiles = True
    usual_limit = USUAL_MIN_DICE
    recognises = staticmethod(gives_maps)
    read_output = staticmethod(read_maps)

    def __init__(
        self, network: Network, options: ImportOptions, samples: int, *, has_data: bool
    ) -> None:
        super().__init__(network, options, samples, has_data=has_data)
        self.layer = layer = find_last_convolution(network)
        unsuited = "a last convolution of 1 by 1" if layer and not layer.is_pointwise else None
        self.method = self.choose_method(layer.kernel.shape[1] if layer else None, unsuited)

    def error_of(self, logits: Matrix, dataset: Dataset, row: int) -> float:
        """The share of wrong pixels."""
        tile = next(cut_tiles(dataset.pixels[row], self.network.preprocessing))
        truth = dataset.mask(row)[tile.rows, tile.columns]
        y, x = np.nonzero(truth != IGNORED)
        height, width, _ = tile.pixels.shape
        predicted = _values_at(logits, (y + 0.5) / height, (x + 0.5) / width).argmax(axis=1)
        return float((predicted != truth[y, x]).sum() / max(len(y), 1))

    def write(self, folder: Path, data: SplitData | None, settings: Settings) -> Bundle:
        layer, draws = self.layer, assembly.no_draws(self.network.answer_shape)
        if data:
            fitting, validation = self._measure(data, settings)
            predicted = fitting.logits.argmax(axis=1)
            cause = (
                "the preprocessing (--mean, --std, --bgr), images of another scale than it learned,"
            )
            self.advise(
                near_chance_advice(self.network, fitting.labels, predicted, "pixels", cause)
            )
            if layer and self.method == "laplace":
                curvature = Curvature.measure(fitting.layer_inputs, fitting.logits)
                held_out = validation.layer_inputs, validation.logits, validation.labels
                prior = fit_prior(curvature, *held_out)
                describe_prior(layer.kernel.shape[1], prior)
                draws = laplace_draws(layer, curvature, prior, self.samples)
        if layer and self.method == "dropout":
            draws = dropout_draws(layer, self.samples)
        assembler = assembly.Assembler(self.network, None)
        return assembler.write(folder, draws, {}, self.options.seed)

    def _measure(self, data: SplitData, settings: Settings) -> list[Measured]:
        """Random pixels of the images that fit, and of those that validate."""
        model = self.network.graph
        names = [LOGITS, *([self.layer.tensor] if self.layer else [])]
        outputs = [onnx.ValueInfoProto(name=name) for name in names]
        part = cut_model(model, model.graph.node, model.graph.input, outputs)
        session = open_session(part.SerializeToString(), settings.device, settings.threads)
        return [
            self._sample(session, data.dataset, some_rows(data.dataset, rows, MOST_IMAGES))
            for rows in (data.rows(Split.TRAINING), data.rows(Split.VALIDATION))
        ]

    def _sample(self, session: Session, dataset: Dataset, rows: Rows) -> Measured:
        generator, parts = np.random.default_rng(self.options.seed), []
        for number in progress(range(len(rows)), "Measuring pixels"):
            tiles = list(cut_tiles(dataset.pixels[rows[number]], self.network.preprocessing))
            tile = tiles[generator.integers(len(tiles))]
            core = dataset.mask(rows[number])[tile.rows, tile.columns]
            y, x = (generator.integers(side, size=PIXELS_AN_IMAGE) for side in core.shape)
            y, x = y[core[y, x] != IGNORED], x[core[y, x] != IGNORED]
            planes = tile.pixels.transpose(2, 0, 1)[None] / np.float32(255)
            maps = session.run(None, {PIXELS: planes.repeat(self.network.fixed_batch or 1, axis=0)})
            down = (y + tile.top + 0.5) / planes.shape[2]
            across = (x + tile.left + 0.5) / planes.shape[3]
            at_pixels = [_values_at(each[0], down, across) for each in maps]
            parts.append((at_pixels[-1], at_pixels[0], core[y, x]))
        inputs, logits, labels = map(np.concatenate, zip(*parts, strict=True))
        check_finite(inputs, logits)
        return Measured(inputs[:, :0], inputs.astype(np.float32), logits, labels.astype(np.int64))


def _values_at(maps: Floats, down: Floats, across: Floats) -> Floats:
    """The (N, C) values of (C, H, W) maps at N places, given as shares of the sides."""
    _, height, width = maps.shape
    return maps[:, (down * height).astype(int), (across * width).astype(int)].T


def dropout_draws(layer: LastConvolution, samples: int) -> DrawNodes:
    """Whole channels are dropped, since neighbouring pixels would make up for single ones."""
    trunk, head, (classes, width) = Builder("draws"), Builder("head"), layer.kernel.shape[:2]
    trunk.add("Cast", layer.tensor, output=LAYER_INPUT, to=TensorProto.FLOAT)
    lost = head.add("Mul", LAYER_INPUT, head.add("Sub", MASK, head.constant(1)))
    change = head.add("Conv", lost, head.constant(layer.kernel), **layer.attributes)
    _add_to_mean(trunk, head, layer, change)
    outputs = {MEAN: (classes, *GRID), LAYER_INPUT: (width, *COARSE_GRID)}
    return DrawNodes("dropout", samples, trunk, outputs, head, assembly.dropout_mask(width, 1, 1))


def laplace_draws(
    layer: LastConvolution, curvature: Curvature, prior: float, samples: int
) -> DrawNodes:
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
    return DrawNodes("laplace", samples, trunk, outputs, head, assembly.unit_noise(classes, 1, 1))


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
