"""What the upload page shows for one image."""

from dataclasses import dataclass

import numpy as np

from demur.images import ImageLimits, Pixels, data_url, read_preview
from demur.predictor import Predictor
from demur.schemas.assessment import Assessment
from demur.tasks.task import Task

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
    """One score beside its threshold. `decides` marks the score that the policy uses."""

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
    # The image as the model saw it, after resizing.
    seen: str
    seen_size: tuple[int, int]
    bars: list[Bar]
    gauges: list[Gauge]


@dataclass(frozen=True)
class FailureCard:
    name: str | None
    error: str


def preview_url(data: bytes, predictor: Predictor, limits: ImageLimits) -> str:
    intensity_range = predictor.bundle.manifest.preprocessing.intensity_range
    return data_url(np.asarray(read_preview(data, PREVIEW_SIDE, intensity_range, limits)), "JPEG")


def result_card(
    name: str | None, preview: str, pixels: Pixels, assessment: Assessment, predictor: Predictor
) -> ResultCard:
    return ResultCard(
        name,
        assessment,
        preview,
        data_url(pixels),
        (pixels.shape[1], pixels.shape[0]),
        _bars(assessment),
        _gauges(assessment, predictor.task),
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


def _gauges(assessment: Assessment, task: Task) -> list[Gauge]:
    """The deciding score first, and then the others that this model has."""
    referral = assessment.referral
    # A screening policy that decides by its band alone has a threshold that no score can pass.
    band_alone = referral.screening is not None and referral.threshold == 1
    values = assessment.uncertainty.model_dump(exclude_none=assessment.samples == 1)
    thresholds = dict(referral.thresholds)
    if not band_alone:
        values[referral.score], thresholds[referral.score] = referral.value, referral.threshold
    gauges = [
        Gauge(name, score.meaning, values[name], thresholds[name], name == referral.score)
        for name, score in task.scores.items()
        if name in values
    ]
    return sorted(gauges, key=lambda gauge: not gauge.decides)
