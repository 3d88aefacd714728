"""Giving an imported classifier its draws."""

from pathlib import Path

import numpy as np

from demur.bundles import FAMILIARITY, Bundle
from demur.core.arrays import Indices
from demur.core.settings import Settings
from demur.tasks.classification import softmax
from demur_training.calibration.unfamiliar import LabelledFeatures, fit_familiarity
from demur_training.graphs import assembly
from demur_training.graphs.importer import (
    Labelled,
    Measured,
    Member,
    describe_prior,
    measure_plain,
    near_chance_advice,
)
from demur_training.graphs.laplace import Curvature, Matrix, fit_prior
from demur_training.graphs.last_layer import find_last_layer
from demur_training.graphs.network import Network
from demur_training.graphs.options import ImportOptions
from demur_training.progress import progress, say

# SGLD stores fewer than T samples if they would hold more weights than this.
MOST_STORED_WEIGHTS = 2**25
STEP_SIZE = 0.1
# Each step sees this share of the images. A smaller one would add noticeable noise of its own.
BATCH_SHARE = 0.25
BURN_IN = 500
STEPS_BETWEEN_SAMPLES = 25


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


def sample_last_layer(
    inputs: Matrix, logits: Matrix, labels: Indices, prior: float, count: int, seed: int
) -> Matrix:
    """Samples of the change to the layer, as (count, D + 1, K). The last row is the bias."""
    rows = np.column_stack([inputs, np.ones(len(inputs))])
    values, axes = np.linalg.eigh(rows.T @ rows)
    # A softmax's loss never curves by more than one half in its logits.
    bounds = values.clip(0) / 2 + prior
    # The chain runs in coordinates where that bound is 1 in every direction.
    to_weights = (axes / np.sqrt(bounds)).astype(np.float32)
    scaled, pull = (
        (rows @ to_weights).astype(np.float32),
        (prior / bounds)[:, None].astype(np.float32),
    )

    generator, batch = np.random.default_rng(seed), max(1, round(BATCH_SHARE * len(rows)))
    position = np.zeros((rows.shape[1], logits.shape[1]), np.float32)
    samples = np.empty((count, *position.shape), np.float32)
    for step in progress(range(1 - BURN_IN, count * STEPS_BETWEEN_SAMPLES + 1), "Sampling weights"):
        chosen = generator.choice(len(rows), batch, replace=False)
        errors = softmax(logits[chosen] + scaled[chosen] @ position).astype(np.float32)
        errors[np.arange(batch), labels[chosen]] -= 1
        gradient = scaled[chosen].T @ errors * (len(rows) / batch) + pull * position
        noise = generator.standard_normal(position.shape, np.float32)
        position += STEP_SIZE**0.5 * noise - STEP_SIZE / 2 * gradient
        if step > 0 and step % STEPS_BETWEEN_SAMPLES == 0:
            samples[step // STEPS_BETWEEN_SAMPLES - 1] = to_weights @ position
    return samples
