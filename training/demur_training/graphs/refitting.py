"""Fitting an imported network's last layer again, for retraining."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from demur.core.arrays import Floats
from demur_training.graphs.importer import LayerData
from demur_training.graphs.last_layer import LastLayer

# How strongly the weights are held to the old ones, from strong to weak.
PULLS = (1e4, 1e3, 100, 10, 1, 0.1, 0.01)
MOST_STEPS = 100
# From (N, K) logits and the labels to the summed loss, and its slope in each logit.
Criterion = Callable[[Floats, NDArray[Any]], tuple[float, Floats]]


def refit_layer(
    old: LastLayer, classes: int, training: LayerData, validation: LayerData, criterion: Criterion
) -> LastLayer:
    """Logistic regression that is pulled towards the old layer, as strongly as validation likes.

    A new class starts as the mean of the others.
    """
    before = np.vstack([old.weights, old.bias]).astype(np.float64)
    added = np.repeat(before.mean(axis=1, keepdims=True), classes - before.shape[1], axis=1)
    before = np.hstack([before, added])
    centre = training[0].mean(axis=0)
    spread = max(float((training[0] - centre).std()), 1e-9)

    def loss_of(data: LayerData) -> Callable[[Floats, float], tuple[float, Floats]]:
        inputs, labels = data
        scaled = np.hstack([(inputs - centre) / spread, np.ones((len(inputs), 1))])
        logits = inputs @ before[:-1] + before[-1]
        return partial(_loss, criterion, scaled.astype(np.float32), logits, labels)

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


def _loss(
    criterion: Criterion,
    inputs: NDArray[np.float32],
    logits: Floats,
    labels: NDArray[Any],
    change: Floats,
    pull: float,
) -> tuple[float, Floats]:
    """The loss after a change to the layer, plus the pull; and its gradient."""
    matrix = change.reshape(inputs.shape[1], -1).astype(np.float32)
    loss, slopes = criterion(logits + inputs @ matrix, labels)
    gradient = (inputs.T @ slopes.astype(np.float32)).ravel() + pull * change
    return float(loss + pull / 2 * change @ change), gradient
