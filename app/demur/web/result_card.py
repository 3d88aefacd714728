"""What the upload page shows for one image: a card, a row of the table, and a line of CSV."""

import secrets
from dataclasses import dataclass, field

import numpy as np

from demur.images import ImageLimits, Pixels, data_url, read_preview
from demur.predictor import Predictor
from demur.schemas.assessment import Assessment
from demur.spreadsheet import Cell, as_list, csv_lines
from demur.web.gauges import Gauge, checks, other_scores

PREVIEW_SIDE = 384
THUMBNAIL_SIDE = 48
CLASSES_SHOWN = 5
# The page's script writes the first two itself, for a file that it could not send.
CSV_COLUMNS = (
    *("file", "error", "label", "probability", "refer", "reasons", "prediction_set"),
    *("score", "value", "threshold", "novelty", "model", "model_version", "policy", "case"),
)


@dataclass(frozen=True)
class Preview:
    """The uploaded picture in two sizes, as data URLs."""

    picture: str = ""
    thumbnail: str = ""


@dataclass(frozen=True)
class Bar:
    """A class's probability, and the range that holds the middle 90% of its draws."""

    label: str
    mean: float
    low: float
    high: float
    draws: list[float]


@dataclass(frozen=True)
class ResultCard:
    name: str | None
    assessment: Assessment
    preview: Preview
    # The image as the model saw it, after resizing.
    seen: str
    seen_size: tuple[int, int]
    bars: list[Bar]
    checks: list[Gauge]
    other_scores: list[Gauge]

    @property
    def id(self) -> str:
        return self.assessment.id

    @property
    def case(self) -> str | None:
        """An audit's case is not named, so that its reviewer cannot tell."""
        return self.assessment.referral.case if self.assessment.referral.refer else None

    @property
    def csv(self) -> str:
        result, referral = self.assessment, self.assessment.referral
        return _csv_line(
            file=self.name,
            label=result.prediction.label if self.bars else None,
            probability=result.prediction.probability,
            refer=referral.refer,
            reasons=" ".join(referral.reasons),
            prediction_set=as_list(result.prediction_set),
            score=referral.score,
            value=referral.value,
            threshold=referral.threshold,
            novelty=result.novelty.value if result.novelty else None,
            model=result.model.name,
            model_version=result.model.version,
            policy=referral.policy,
            case=self.case,
        )


@dataclass(frozen=True)
class FailureCard:
    name: str | None
    error: str
    id: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def csv(self) -> str:
        return _csv_line(file=self.name, error=self.error)


def _csv_line(**cells: Cell) -> str:
    return csv_lines([[cells.get(column) for column in CSV_COLUMNS]])


def make_preview(data: bytes, predictor: Predictor, limits: ImageLimits) -> Preview:
    intensity_range = predictor.bundle.manifest.preprocessing.intensity_range
    image = read_preview(data, PREVIEW_SIDE, intensity_range, limits)
    picture = data_url(np.asarray(image), "JPEG")
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return Preview(picture, data_url(np.asarray(image), "JPEG"))


def result_card(
    name: str | None, preview: Preview, pixels: Pixels, assessment: Assessment, predictor: Predictor
) -> ResultCard:
    return ResultCard(
        name,
        assessment,
        preview,
        data_url(pixels),
        (pixels.shape[1], pixels.shape[0]),
        _bars(assessment),
        checks(assessment, predictor.task),
        other_scores(assessment, predictor.task),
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
