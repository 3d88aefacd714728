"""The Laplace approximation on the last layer: a Gaussian around the trained weights.

Its precision is the prior's plus the curvature of the loss, taken as the Kronecker product of one
factor for the layer's inputs and one for its outputs. The logits of an image are then Gaussian too,
with the output factor's eigenvectors as their axes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

from demur.core.arrays import Floats, Indices
from demur.tasks.classification import softmax

Matrix = NDArray[np.float32]

# The eigenvectors of a wider layer take minutes to find, and hundreds of megabytes.
MOST_INPUTS = 4_096
# The priors that are tried, by the deviation that each would give a typical image's logits if
# there were no data. The narrowest still leaves draws that differ by far more than rounding.
PRIOR_DEVIATIONS = np.geomspace(0.1, 100, 13)
DRAWS_FOR_THE_PRIOR = 32
IMAGES_AT_ONCE = 64


@dataclass(frozen=True)
class Curvature:
    """The eigenvalues and eigenvectors (in columns) of the two Kronecker factors."""

    input_values: Floats
    input_axes: Floats
    output_values: Floats
    output_axes: Floats

    @classmethod
    def measure(cls, inputs: Matrix, logits: Matrix) -> "Curvature":
        """The curvature at a last layer's (N, D) inputs and (N, K) outputs. It needs no labels."""
        chances = softmax(logits)
        return cls.of(inputs, np.diag(chances.sum(axis=0)) - chances.T @ chances)

    @classmethod
    def of(cls, inputs: Matrix, outputs: Floats) -> "Curvature":
        """`outputs` is the (K, K) curvature of the loss in the logits, summed over the images."""
        rows = inputs.astype(np.float64)
        input_values, input_axes = np.linalg.eigh(rows.T @ rows / len(rows))
        output_values, output_axes = np.linalg.eigh(outputs)
        return cls(input_values.clip(0), input_axes, output_values.clip(0), output_axes)

    def variances(self, prior: float) -> tuple[Floats, Floats]:
        """The variances of the (D, K) weights and K biases, under a prior of that precision."""
        of_weights = 1 / (np.outer(self.input_values, self.output_values) + prior)
        return of_weights, 1 / (self.output_values + prior)

    def deviations(self, inputs: Matrix, prior: float) -> Floats:
        """The (N, K) standard deviations of each image's logits along the output axes."""
        of_weights, of_biases = self.variances(prior)
        return np.sqrt(np.square(inputs @ self.input_axes) @ of_weights + of_biases)


def _of_class(draws: Floats, labels: Indices) -> Floats:
    of_label = np.take_along_axis(draws, labels[:, None, None], axis=2)[..., 0]
    return np.asarray(of_label - logsumexp(draws, axis=2))


def fit_prior(
    curvature: Curvature,
    inputs: Matrix,
    logits: Matrix,
    labels: NDArray[Any],
    log_probability: Callable[[Floats, NDArray[Any]], Floats] = _of_class,
) -> float:
    """The prior precision under which the mean of the draws best predicts held-out labels.

    `log_probability` is that of some images' labels under each of their (N, T, K) logits.
    """
    noise = np.random.default_rng(0).standard_normal((DRAWS_FOR_THE_PRIOR // 2, logits.shape[1]))
    # Opposite pairs have a mean of exactly zero, so that chance favours no prior.
    noise = np.concatenate([noise, -noise]).astype(np.float32)
    axes = curvature.output_axes.T.astype(np.float32)

    def log_likelihood(prior: float) -> float:
        deviations, total = curvature.deviations(inputs, prior).astype(np.float32), 0.0
        for start in range(0, len(inputs), IMAGES_AT_ONCE):
            rows = slice(start, start + IMAGES_AT_ONCE)
            draws = logits[rows, None] + (deviations[rows, None] * noise) @ axes
            total += float(logsumexp(log_probability(draws, labels[rows]), axis=1).sum())
        return total

    typical_size = curvature.input_values.sum() + 1
    return float(max(typical_size / PRIOR_DEVIATIONS**2, key=log_likelihood))
