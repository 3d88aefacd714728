"""The uncertainty scores of a set of draws. Higher always means less sure."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
ScoreName = Literal[
    "sigma_pred",
    "sigma_squared",
    "sigma_model",
    "variation_ratio",
    "predictive_entropy",
    "mutual_information",
    "least_confidence",
]
ALL_SCORES: tuple[ScoreName, ...] = get_args(ScoreName)
# `least_confidence` is the baseline that these have to beat.
SIX_SCORES = ALL_SCORES[:6]

MEANINGS: dict[ScoreName, str] = {
    "sigma_pred": "How much the winning class's probability moves between draws.",
    "sigma_squared": "The variance between draws, averaged over all classes.",
    "sigma_model": "The spread between draws, averaged over all classes.",
    "variation_ratio": "The share of draws that vote against the most frequent answer.",
    "predictive_entropy": "How widely the average answer is spread over the classes.",
    "mutual_information": "The part of the doubt that comes from draws disagreeing.",
    "least_confidence": "The probability left for all classes but the winner.",
}


@dataclass(frozen=True)
class Summary:
    """N images: the (N, K) mean of their draws, and N values of each score."""

    mean: Floats
    scores: dict[ScoreName, Floats]

    @property
    def predicted(self) -> NDArray[np.int64]:
        return np.asarray(self.mean.argmax(axis=1), dtype=np.int64)


def softmax(logits: NDArray[np.floating]) -> Floats:
    with np.errstate(invalid="ignore"):
        powers = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def entropy(probabilities: Floats) -> Floats:
    """In nats, over the last axis, with 0 log 0 = 0."""
    logs = np.log(np.where(probabilities > 0, probabilities, 1))
    return np.asarray(np.abs((probabilities * logs).sum(axis=-1)))


def summarise(draws: NDArray[np.floating]) -> Summary:
    """Score (N, T, K) probabilities. An image with a non-finite draw gets NaN throughout."""
    finite = np.isfinite(draws).all(axis=(1, 2))
    exact = np.where(finite[:, None, None], draws, np.nan).astype(np.float64, copy=False)
    count, samples, classes = exact.shape
    rows = np.arange(count)
    mean, sd = exact.mean(axis=1), exact.std(axis=1)
    ballots = exact.argmax(axis=2) + classes * rows[:, None]
    votes = np.bincount(ballots.ravel(), minlength=count * classes).reshape(count, classes)
    total = entropy(mean)
    return Summary(
        mean,
        {
            "sigma_pred": sd[rows, mean.argmax(axis=1)],
            "sigma_squared": np.square(sd).mean(axis=1),
            "sigma_model": sd.mean(axis=1),
            "variation_ratio": np.where(finite, (samples - votes.max(axis=1)) / samples, np.nan),
            "predictive_entropy": total,
            "mutual_information": np.clip(total - entropy(exact).mean(axis=1), 0, total),
            "least_confidence": 1 - mean.max(axis=1),
        },
    )
