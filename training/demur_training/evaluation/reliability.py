"""Whether the probabilities mean what they say."""

from dataclasses import dataclass

import numpy as np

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


def reliability(seen: Observations) -> Reliability:
    # An image with no finite answer counts as a uniform guess.
    mean = np.nan_to_num(seen.summary.mean, nan=1 / len(seen.classes))
    top, of_truth = mean.max(axis=1), mean[np.arange(len(seen)), seen.labels]
    bins = np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], top)
    images = np.bincount(bins)
    confidence = np.bincount(bins, top)[images > 0] / images[images > 0]
    accuracy = np.bincount(bins, ~seen.wrong)[images > 0] / images[images > 0]
    gaps = accuracy - confidence
    return Reliability(
        ece=float(np.average(np.abs(gaps), weights=images[images > 0])),
        calibration_mse=float(np.square(gaps).mean()),
        nll=float(-np.log(np.maximum(of_truth, SMALLEST_PROBABILITY)).mean()),
        brier=float((np.square(mean).sum(axis=1) - 2 * of_truth + 1).mean()),
        confidence=confidence.tolist(),
        accuracy=accuracy.tolist(),
        images=images[images > 0].tolist(),
    )
