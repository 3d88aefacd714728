"""The uncertainty scores of a classifier, and the running totals that they are computed from.

A new score is an entry in its task's table, such as `SCORES`: a sentence for people, and a function
from the totals to one number an image, where higher is more doubtful. Add its name to `ScoreName`,
since policies store it. Calibration and reports then offer it. If it may stop early, give it an
`influence` function and list it in `STOPPABLE`.
"""

from typing import Literal

import numpy as np

from demur.core.arrays import Floats, Indices
from demur.core.decision import Summary
from demur.core.policy import ScoreName
from demur.tasks.totals import ClassSums, Moments, Score


def entropy(probabilities: Floats) -> Floats:
    """In nats, over the last axis, with 0 log 0 = 0."""
    logs = np.maximum(probabilities, np.finfo(probabilities.dtype).tiny)
    np.log(logs, out=logs)
    return np.asarray(np.abs(np.einsum("...k,...k->...", probabilities, logs)))


class ClassTotals(Moments):
    """Sums over (N, t, K) probabilities. One draw of NaN makes every score of its image NaN."""

    def __init__(self, images: int, classes: int, order: Literal["C", "F"] = "C") -> None:
        super().__init__(images, classes, order)
        self.votes = np.zeros((images, classes), dtype=np.int64, order=order)
        self.entropies = np.zeros(images)

    def add(self, images: Indices | slice, draws: Floats) -> None:
        super().add(images, draws)
        self.votes[images] += self.count_votes(draws)
        self.entropies[images] += entropy(draws).sum(axis=1)

    def merge(self, images: Indices | slice, sums: ClassSums) -> None:
        self._update(images, sums.count, sums.mean, sums.squared_deviations)
        self.votes[images] += sums.votes.astype(np.int64)
        self.entropies[images] += sums.entropies

    def count_votes(self, draws: Floats) -> Indices:
        """(N, K): how many draws each class won."""
        images, _, classes = draws.shape
        cells = np.arange(images)[:, None] * classes + draws.argmax(axis=2)
        return np.bincount(cells.ravel(), minlength=images * classes).reshape(images, classes)

    def summary(self) -> Summary:
        return Summary(self.mean.argmax(axis=1), self.mean.copy(), self.score(SCORES))


def _sigma_pred(totals: ClassTotals) -> Floats:
    images = np.arange(len(totals.mean))
    return np.asarray(np.sqrt(totals.variance[images, totals.mean.argmax(axis=1)]))


def _variation_ratio(totals: ClassTotals) -> Floats:
    against = (totals.counts - totals.votes.max(axis=1)) / totals.counts
    return np.where(np.isfinite(totals.entropies), against, np.nan)


def _mutual_information(totals: ClassTotals) -> Floats:
    whole = entropy(totals.mean)
    return np.clip(whole - totals.entropies / totals.counts, 0, whole)


def _influence_on_entropy(draws: Floats) -> Floats:
    log_mean = np.log(np.maximum(draws.mean(axis=1), 1e-300))
    return np.asarray(-np.einsum("ntk,nk->nt", draws, log_mean))


def _influence_on_confidence(draws: Floats) -> Floats:
    return np.asarray(-draws[np.arange(len(draws)), :, draws.mean(axis=1).argmax(axis=1)])


SCORES: dict[ScoreName, Score[ClassTotals]] = {
    "sigma_pred": Score(
        "How much the winning class's probability moves between draws.", _sigma_pred
    ),
    "sigma_squared": Score(
        "The variance between draws, averaged over all classes.",
        lambda totals: totals.variance.mean(axis=1),
    ),
    "sigma_model": Score(
        "The spread between draws, averaged over all classes.",
        lambda totals: np.sqrt(totals.variance).mean(axis=1),
    ),
    "variation_ratio": Score(
        "The share of draws that vote against the most frequent answer.", _variation_ratio
    ),
    "predictive_entropy": Score(
        "How widely the average answer is spread over the classes.",
        lambda totals: entropy(totals.mean),
        _influence_on_entropy,
        needs_draws=False,
    ),
    "mutual_information": Score(
        "The part of the doubt that comes from draws disagreeing.", _mutual_information
    ),
    # The baseline that the six above have to beat.
    "least_confidence": Score(
        "The probability left for all classes but the winner.",
        lambda totals: 1 - totals.mean.max(axis=1),
        _influence_on_confidence,
        needs_draws=False,
    ),
}
