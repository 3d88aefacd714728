"""Whether the probabilities mean what they say."""

from dataclasses import dataclass

import numpy as np

from demur.core.schemas import Indices
from demur_training.calibration.observations import Observations

BINS = 15
SMALLEST_PROBABILITY = 1e-15


@dataclass(frozen=True)
class Reliability:
    """The curve covers the bins of the top probability that hold an image."""

    ece: float
    calibration_mse: float
    nll: float
    brier: float
    confidence: list[float]
    accuracy: list[float]
    images: list[int]


class Confidence:
    """Each image's top probability and its bin, kept so that a resample costs linear time."""

    def __init__(self, seen: Observations) -> None:
        # An image with no finite answer counts as a uniform guess.
        mean = np.nan_to_num(seen.summary.mean, nan=1 / len(seen.classes))
        of_truth = mean[np.arange(len(seen)), seen.labels]
        self.top, self.right = mean.max(axis=1), ~seen.wrong
        self.bins = np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], self.top)
        self.log_losses = -np.log(np.maximum(of_truth, SMALLEST_PROBABILITY))
        self.squared_errors = np.square(mean).sum(axis=1) - 2 * of_truth + 1

    def ece(self, copies: Indices) -> float:
        gaps = np.bincount(self.bins, copies * (self.right - self.top))
        return float(np.abs(gaps).sum() / copies.sum())


def reliability(seen: Observations) -> Reliability:
    found = Confidence(seen)
    images = np.bincount(found.bins)
    confidence = np.bincount(found.bins, found.top)[images > 0] / images[images > 0]
    accuracy = np.bincount(found.bins, found.right)[images > 0] / images[images > 0]
    return Reliability(
        ece=found.ece(np.ones(len(seen), dtype=np.int64)),
        calibration_mse=float(np.square(accuracy - confidence).mean()),
        nll=float(found.log_losses.mean()),
        brier=float(found.squared_errors.mean()),
        confidence=confidence.tolist(),
        accuracy=accuracy.tolist(),
        images=images[images > 0].tolist(),
    )
