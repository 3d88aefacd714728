"""Giving an imported classifier its draws."""

from pathlib import Path

import numpy as np

from demur.bundles import FAMILIARITY, Bundle
from demur.core.settings import Settings
from demur_training.calibration.unfamiliar import LabelledFeatures, fit_familiarity
from demur_training.data import Dataset
from demur_training.data.dealing import SplitData
from demur_training.graphs import assembly
from demur_training.graphs.importer import (
    Importer,
    LayerFitter,
    Measured,
    describe_prior,
    measure_plain,
    near_chance_advice,
)
from demur_training.graphs.laplace import Curvature, Matrix, fit_prior
from demur_training.graphs.last_layer import find_last_layer
from demur_training.graphs.network import Network
from demur_training.options import ImportOptions
from demur_training.progress import say
from demur_training.tasks.classification.last_layer import fit_layer, sample_last_layer
from demur_training.tasks.classification.outputs import read_scores

# SGLD stores fewer than T samples if they would hold more weights than this.
MOST_STORED_WEIGHTS = 2**25


class Classifier(Importer):
    methods = ("laplace", "sgld", "dropout", "none")
    model_kinds = ("onnx", "hub")
    read_output = staticmethod(read_scores)

    def __init__(
        self, network: Network, options: ImportOptions, samples: int, *, has_data: bool
    ) -> None:
        super().__init__(network, options, samples, has_data=has_data)
        self.layer = find_last_layer(network)
        self.method = self.choose_method(len(self.layer.weights) if self.layer else None)

    @staticmethod
    def layer_fitter() -> LayerFitter:
        return fit_layer

    def error_of(self, logits: Matrix, dataset: Dataset, row: int) -> float:
        return float(logits.argmax() != dataset.labels[row])

    def write(self, folder: Path, data: SplitData | None, settings: Settings) -> Bundle:
        assembler, seed = assembly.Assembler(self.network, self.layer), self.options.seed
        if data is None:
            return assembler.write(folder, self._draws(), {}, seed)
        fitting, validation = measure_plain(assembler, data, settings)
        labels = np.concatenate([fitting.labels, validation.labels])
        predicted = np.concatenate([fitting.logits, validation.logits]).argmax(axis=1)
        self.advise(near_chance_advice(self.network, labels, predicted, "images", self.suspect))
        draws = self._draws(fitting, validation)
        # The features are at hand, which saves the finish a pass over the images.
        familiarity = fit_familiarity(
            LabelledFeatures(fitting.features, fitting.labels),
            LabelledFeatures(validation.features, validation.labels),
            assembler.feature_groups,
            self.options.max_unfamiliar,
        )
        return assembler.write(folder, draws, {FAMILIARITY: familiarity.to_bytes()}, seed)

    def _draws(
        self, fitting: Measured | None = None, validation: Measured | None = None
    ) -> assembly.DrawNodes:
        layer, samples = self.layer, self.samples
        if layer and self.method == "dropout":
            return assembly.dropout_draws(layer, samples)
        if self.method == "none" or not (layer and fitting and validation):
            return assembly.no_draws(self.network.answer_shape)
        curvature = Curvature.measure(fitting.layer_inputs, fitting.logits)
        prior = fit_prior(curvature, validation.layer_inputs, validation.logits, validation.labels)
        describe_prior(len(layer.weights), prior)
        if self.method == "laplace":
            return assembly.laplace_draws(curvature, prior, samples)
        count = max(2, min(samples, MOST_STORED_WEIGHTS // layer.weights.size))
        if count < samples:
            say(f"Storing {count} samples, since the layer is large.")
        inputs, logits, labels = fitting.layer_inputs, fitting.logits, fitting.labels
        return assembly.sgld_draws(
            sample_last_layer(inputs, logits, labels, prior, count, self.options.seed)
        )
