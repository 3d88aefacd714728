"""Fitting a classifier's last layer: samples of it by SGLD, and a new one for retraining."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax

from demur.core.arrays import Floats, Indices
from demur.tasks.classification import softmax
from demur_training.graphs.importer import (
    LayerData,
)
from demur_training.graphs.laplace import Matrix
from demur_training.graphs.last_layer import LastLayer
from demur_training.progress import progress

STEP_SIZE = 0.1

# Each step sees this share of the images. A smaller one would add noticeable noise of its own.
BATCH_SHARE = 0.25

BURN_IN = 500

STEPS_BETWEEN_SAMPLES = 25
# How strongly the weights are held to the old ones, from strong to weak.
PULLS = (1e4, 1e3, 100, 10, 1, 0.1, 0.01)
MOST_STEPS = 100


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
    old: LastLayer, classes: int, training: LayerData, validation: LayerData
) -> LastLayer:
    """Logistic regression that is pulled towards the old layer, as strongly as validation likes.

    A new class starts as the mean of the others.
    """
    before = np.vstack([old.weights, old.bias]).astype(np.float64)
    added = np.repeat(before.mean(axis=1, keepdims=True), classes - before.shape[1], axis=1)
    before = np.hstack([before, added])
    centre = training[0].mean(axis=0)
    spread = max(float((training[0] - centre).std()), 1e-9)

    def loss_of(data: LayerData) -> "_Loss":
        inputs, labels = data
        scaled = np.hstack([(inputs - centre) / spread, np.ones((len(inputs), 1))])
        return _Loss(scaled.astype(np.float32), inputs @ before[:-1] + before[-1], labels)

    fit, check = loss_of(training), loss_of(validation)
    changes = [np.zeros(before.size)]
    for pull in PULLS:
        limit = {"maxiter": MOST_STEPS}
        changes.append(minimize(fit, changes[-1], (pull,), "L-BFGS-B", True, options=limit).x)
    # Without a change, a new class would never be the answer.
    candidates = changes[1:] if added.size else changes
    change = min(candidates, key=lambda each: check(each, 0)[0]).reshape(before.shape)
    weights = before[:-1] + change[:-1] / spread
    bias = before[-1] + change[-1] - centre @ change[:-1] / spread
    return LastLayer(old.tensor, weights.astype(np.float32), bias.astype(np.float32))


class _Loss:
    """The cross-entropy after a change to the layer, plus the pull; and its gradient."""

    def __init__(self, inputs: NDArray[np.float32], logits: Floats, labels: Indices) -> None:
        self._inputs, self._logits, self._truth = inputs, logits, (np.arange(len(labels)), labels)

    def __call__(self, change: Floats, pull: float) -> tuple[float, Floats]:
        matrix = change.reshape(self._inputs.shape[1], -1).astype(np.float32)
        logs = log_softmax(self._logits + self._inputs @ matrix, axis=1)
        slopes = np.exp(logs).astype(np.float32)
        slopes[self._truth] -= 1
        loss = pull / 2 * change @ change - logs[self._truth].sum()
        return float(loss), (self._inputs.T @ slopes).ravel() + pull * change
