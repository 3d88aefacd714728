"""Fitting a classifier's last layer: samples of it by SGLD, and a new one for retraining."""

import numpy as np
from scipy.special import log_softmax

from demur.core.arrays import Floats, Indices
from demur.tasks.classification import softmax
from demur_training.graphs.importer import (
    LayerData,
)
from demur_training.graphs.laplace import Matrix
from demur_training.graphs.last_layer import LastLayer
from demur_training.graphs.refitting import refit_layer
from demur_training.progress import progress

STEP_SIZE = 0.1

# Each step sees this share of the images. A smaller one would add noticeable noise of its own.
BATCH_SHARE = 0.25

BURN_IN = 500

STEPS_BETWEEN_SAMPLES = 25


def sample_last_layer(
    inputs: Matrix, logits: Matrix, labels: Indices, prior: float, count: int, seed: int
) -> Matrix:
    """Samples of the change to the layer, as (count, D + 1, K). The last row is the bias.

    This is stochastic gradient Langevin dynamics. The images that trained the model are not at
    hand, so the prior stands in for them: a Gaussian around the trained weights. Steps are scaled
    by a fixed upper bound on the curvature, so one step size is stable for any features.
    """
    rows = np.column_stack([inputs, np.ones(len(inputs))])
    values, axes = np.linalg.eigh(rows.T @ rows)
    # A softmax's loss never curves by more than one half in its logits.
    bounds = values.clip(0) / 2 + prior
    # The chain runs in coordinates where that bound is 1 in every direction.
    to_weights = (axes / np.sqrt(bounds)).astype(np.float32)
    scaled = (rows @ to_weights).astype(np.float32)
    pull = (prior / bounds)[:, None].astype(np.float32)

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


def fit_layer(
    old: LastLayer, classes: tuple[str, ...], training: LayerData, validation: LayerData
) -> LastLayer:
    return refit_layer(old, len(classes), training, validation, _cross_entropy)


def _cross_entropy(logits: Floats, labels: Indices) -> tuple[float, Floats]:
    logs, truths = log_softmax(logits, axis=1), (np.arange(len(labels)), labels)
    slopes = np.exp(logs)
    slopes[truths] -= 1
    return -float(logs[truths].sum()), slopes
