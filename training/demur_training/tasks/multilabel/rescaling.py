"""Draws for findings whose logits come from no linear layer, such as those of a detector.

Each finding's logit gets a slope and an offset (Platt's scaling), with a Laplace posterior over the
two. So the draws differ most for a finding, and at a score, of which the images showed little.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from demur.core.arrays import Flags, Floats
from demur.tasks.multilabel import PRESENT, UNKNOWN, Marks
from demur_training.graphs import assembly
from demur_training.graphs.builder import Builder
from demur_training.graphs.laplace import Matrix
from demur_training.graphs.network import LOGITS

UNCHANGED = np.array([1.0, 0.0])
# Of the prior on a slope and an offset: deviations of 0.5 and 1.
PRECISION = np.diag([4.0, 1.0])


@dataclass(frozen=True)
class Rescaling:
    # (K, 2) slopes and offsets, and their (K, 2, 2) covariances.
    means: Floats
    covariances: Floats

    @classmethod
    def fit(cls, logits: Matrix, marks: Marks) -> "Rescaling":
        """A rare finding stays near what fits all of them together."""
        known, present = marks != UNKNOWN, marks == PRESENT
        common, _ = _posterior(logits[known], present[known], UNCHANGED)
        each = [
            _posterior(logits[rows, k], present[rows, k], common) for k, rows in enumerate(known.T)
        ]
        return cls(np.array([mean for mean, _ in each]), np.array([spread for _, spread in each]))

    def draws(self, samples: int) -> assembly.DrawNodes:
        trunk, (slopes, offsets) = Builder("draws"), self.means.T

        def line(factor: str, constant: Floats) -> str:
            return trunk.add("Add", trunk.add("Mul", factor, LOGITS), trunk.constant(constant))

        (of_slopes, together), (_, of_offsets) = self.covariances.transpose(1, 2, 0)
        variances = line(line(trunk.constant(of_slopes), 2 * together), of_offsets)
        mean = line(trunk.constant(slopes), offsets)
        return assembly.gaussian_draws(trunk, mean, variances, np.eye(len(slopes)), samples)


def _posterior(logits: Matrix, present: Flags, centre: Floats) -> tuple[Floats, Floats]:
    """The likeliest slope and offset under a prior around `centre`, and their covariance."""
    rows = np.column_stack([logits, np.ones(len(logits))])

    def loss(weights: Floats) -> tuple[float, Floats]:
        scaled, pull = rows @ weights, PRECISION @ (weights - centre)
        of_labels = -log_expit(np.where(present, scaled, -scaled)).sum()
        return of_labels + pull @ (weights - centre) / 2, (expit(scaled) - present) @ rows + pull

    best = minimize(loss, centre, method="BFGS", jac=True).x
    chances = expit(rows @ best)
    return best, np.linalg.inv(rows.T * chances * (1 - chances) @ rows + PRECISION)
