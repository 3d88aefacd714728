"""The uncertainty scores of a classifier, and the running totals that they are computed from."""

import numpy as np

from demur.schemas.arrays import Floats, Indices
from demur.schemas.policy import ScoreName
from demur.tasks.task import Score, Summary


def entropy(probabilities: Floats) -> Floats:
    """In nats, over the last axis, with 0 log 0 = 0."""
    logs = np.log(np.where(probabilities > 0, probabilities, 1))
    return np.asarray(np.abs((probabilities * logs).sum(axis=-1)))


class ClassTotals:
    """Sums over (N, t, K) probabilities. One draw of NaN makes every score of its image NaN."""

    def __init__(self, images: int, classes: int) -> None:
        self.counts = np.zeros(images, dtype=np.int64)
        self.mean = np.zeros((images, classes))
        self.squared_deviations = np.zeros((images, classes))
        self.votes = np.zeros((images, classes), dtype=np.int64)
        self.entropies = np.zeros(images)

    def add(self, images: Indices, draws: Floats) -> None:
        # Chan's update, since a plain sum of squares would lose small variances to rounding.
        before, added = self.counts[images, None], draws.shape[1]
        mean = draws.mean(axis=1)
        shift, weight = mean - self.mean[images], added / (before + added)
        within = np.square(draws - mean[:, None]).sum(axis=1)
        self.squared_deviations[images] += within + np.square(shift) * before * weight
        self.mean[images] += shift * weight
        np.add.at(self.votes, (images[:, None], draws.argmax(axis=2)), 1)
        self.entropies[images] += entropy(draws).sum(axis=1)
        self.counts[images] += added

    @property
    def variance(self) -> Floats:
        return self.squared_deviations / self.counts[:, None]

    def summary(self) -> Summary:
        scores = {name: score.compute(self) for name, score in SCORES.items()}
        for name, score in SCORES.items():
            if score.needs_draws:
                scores[name][self.counts < 2] = np.nan
        return Summary(self.mean.argmax(axis=1), self.mean.copy(), scores)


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
    "least_confidence": Score(
        "The probability left for all classes but the winner.",
        lambda totals: 1 - totals.mean.max(axis=1),
        _influence_on_confidence,
        needs_draws=False,
    ),
}
