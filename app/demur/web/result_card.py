"""What the upload page shows for one image."""

from dataclasses import dataclass

import numpy as np

from demur.classifier import Classifier
from demur.images import Pixels, data_url, read_preview
from demur.results import Assessment
from demur.scores import MEANINGS, SIX_SCORES

PREVIEW_SIDE = 384
CLASSES_SHOWN = 5


@dataclass(frozen=True)
class Bar:
    """A class's probability, and the range that holds the middle 90% of its draws."""

    label: str
    mean: float
    low: float
    high: float
    draws: list[float]


@dataclass(frozen=True)
class Gauge:
    name: str
    meaning: str
    value: float | None
    threshold: float | None
    decides: bool

    @property
    def above(self) -> bool:
        return self.value is not None and self.threshold is not None and self.value > self.threshold

    @property
    def fill(self) -> float:
        """From 0 to 1, with the threshold at one half."""
        if not self.value or self.threshold is None:
            return 0
        return self.value / (self.value + self.threshold)


@dataclass(frozen=True)
class ResultCard:
    name: str | None
    assessment: Assessment
    picture: str
    seen: str
    seen_size: tuple[int, int]
    bars: list[Bar]
    gauges: list[Gauge]


@dataclass(frozen=True)
class FailureCard:
    name: str | None
    error: str


def result_card(
    name: str | None, data: bytes, pixels: Pixels, assessment: Assessment, classifier: Classifier
) -> ResultCard:
    intensity_range = classifier.bundle.manifest.preprocessing.intensity_range
    preview = read_preview(data, PREVIEW_SIDE, intensity_range, classifier.limits)
    return ResultCard(
        name,
        assessment,
        data_url(np.asarray(preview), "JPEG"),
        data_url(pixels),
        (pixels.shape[1], pixels.shape[0]),
        _bars(assessment),
        _gauges(assessment),
    )


def _bars(assessment: Assessment) -> list[Bar]:
    if assessment.draws is None or assessment.prediction.probability is None:
        return []
    draws = np.array(assessment.draws.values, dtype=np.float64)
    mean = draws.mean(axis=0)
    low, high = np.quantile(draws, [0.05, 0.95], axis=0)
    return [
        Bar(assessment.draws.classes[k], mean[k], low[k], high[k], draws[:, k].tolist())
        for k in np.argsort(-mean, kind="stable")[:CLASSES_SHOWN]
    ]


def _gauges(assessment: Assessment) -> list[Gauge]:
    referral = assessment.referral
    deciding = [
        Gauge(name, meaning, referral.value, referral.threshold, decides=True)
        for name, meaning in MEANINGS.items()
        if name == referral.score
    ]
    values = assessment.uncertainty.model_dump()
    return deciding + [
        Gauge(name, MEANINGS[name], values[name], referral.thresholds[name], decides=False)
        for name in SIX_SCORES
        if name != referral.score
    ]
