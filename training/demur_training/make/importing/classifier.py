"""Giving an imported classifier its draws."""

from pathlib import Path

import numpy as np

from demur.core.bundles import FAMILIARITY, Bundle
from demur.core.settings import Settings
from demur_training.calibration.unfamiliar import LabelledFeatures, fit_familiarity
from demur_training.make.importing import assembly
from demur_training.make.importing.laplace import Curvature, fit_prior
from demur_training.make.importing.last_layer import find_last_layer
from demur_training.make.importing.member import (
    Labelled,
    Measured,
    Member,
    describe_prior,
    measure_plain,
)
from demur_training.make.importing.near_chance import near_chance_advice
from demur_training.make.importing.network import Network
from demur_training.make.importing.options import ImportOptions
from demur_training.make.importing.sgld import sample_last_layer
from demur_training.progress import say

# SGLD stores fewer than T samples if they would hold more weights than this.
MOST_STORED_WEIGHTS = 2**25


class Classifier(Member):
    methods = ("laplace", "sgld", "dropout", "none")

    def __init__(self, network: Network, options: ImportOptions, *, has_data: bool) -> None:
        super().__init__(network, options, has_data=has_data)
        self.layer = find_last_layer(network)
        self.method = self.choose_method(len(self.layer.weights) if self.layer else None)

    def write(self, folder: Path, data: Labelled | None, settings: Settings) -> Bundle:
        assembler, seed = assembly.Assembler(self.network, self.layer), self.options.seed
        if data is None:
            return assembler.write(folder, self._ending(), {}, seed)
        fitting, validation = measure_plain(assembler, data.dataset, data.rows, settings)
        labels = np.concatenate([fitting.labels, validation.labels])
        predicted = np.concatenate([fitting.logits, validation.logits]).argmax(axis=1)
        self.advise(near_chance_advice(self.network, labels, predicted))
        ending = self._ending(fitting, validation)
        familiarity = fit_familiarity(
            LabelledFeatures(fitting.features, fitting.labels),
            LabelledFeatures(validation.features, validation.labels),
            assembler.feature_groups,
            self.options.max_unfamiliar,
        )
        return assembler.write(folder, ending, {FAMILIARITY: familiarity.to_bytes()}, seed)

    def _ending(
        self, fitting: Measured | None = None, validation: Measured | None = None
    ) -> assembly.Ending:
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
