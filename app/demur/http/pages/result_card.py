"""What the upload page shows for one image: a card, a row of the table, and a line of CSV."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from demur.images import ImageLimits, Pixels, data_url, read_preview
from demur.models.predictor import Predictor
from demur.tables import Cell, csv_lines
from demur.tasks import TASKS, AnyAssessment
from demur.tasks.showing import Evidence
from demur.tasks.task import Task

THUMBNAIL_SIDE = 48
# One table holds the results of all tasks. The page's script writes the first two itself, for a
# file that it could not send.
CSV_COLUMNS = (
    *("file", "error", "label", "probability", "refer", "reasons", "prediction_set"),
    *("score", "value", "threshold", "novelty", "model", "model_version", "policy", "case"),
    *(column for task in TASKS.values() for column in task.page_columns),
)
NOVELTY_MEANING = "How far this image lies from those that the model learned from."


@dataclass(frozen=True)
class Gauge:
    name: str
    meaning: str
    value: float | None
    threshold: float | None = None

    @property
    def above(self) -> bool:
        return self.value is not None and self.threshold is not None and self.value > self.threshold

    @property
    def fill(self) -> float:
        """From 0 to 1, with the threshold at one half."""
        if self.value is None or self.threshold is None:
            return 0
        if self.threshold <= 0:
            return float(self.above)
        value = max(self.value, 0)
        return value / (value + self.threshold)


@dataclass(frozen=True)
class Preview:
    """The uploaded picture in two sizes, and any map to lay over it, as data URLs."""

    picture: str = ""
    thumbnail: str = ""
    heatmap: str = ""


@dataclass(frozen=True)
class ResultCard:
    id: str
    name: str | None
    assessment: AnyAssessment
    preview: Preview
    evidence: Evidence
    task: Task
    checks: list[Gauge]
    other_scores: list[Gauge]

    @property
    def held(self) -> bool:
        return "held" in self.assessment.referral.reasons

    @property
    def has_answer(self) -> bool:
        return self.evidence.has_answer

    @property
    def case(self) -> str | None:
        """An audit's case is not named, so that its reviewer cannot tell."""
        return self.assessment.referral.case if self.assessment.referral.refer else None

    @property
    def csv(self) -> str:
        result = self.assessment
        cells = self.task.cells(result) | {"file": self.name, "case": self.case}
        cells |= {"model": result.model.name, "model_version": result.model.version}
        return _csv_line(cells if self.has_answer else cells | {"label": None})


@dataclass(frozen=True)
class FailureCard:
    name: str | None
    error: str
    id: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def csv(self) -> str:
        return _csv_line({"file": self.name, "error": self.error})


def _csv_line(cells: Mapping[str, Cell]) -> str:
    return csv_lines([[cells.get(column) for column in CSV_COLUMNS]])


def make_preview(data: bytes, predictor: Predictor, limits: ImageLimits) -> Preview:
    manifest = predictor.bundle.manifest
    side = predictor.task.preview_side
    image = read_preview(data, side, manifest.preprocessing.intensity_range, limits)
    picture = data_url(np.asarray(image), "JPEG")
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return Preview(picture, data_url(np.asarray(image), "JPEG"))


def result_card(
    id: str,
    name: str | None,
    preview: Preview,
    pixels: Pixels,
    assessment: AnyAssessment,
    predictor: Predictor,
) -> ResultCard:
    deciding, others = (
        checks(assessment, predictor.task),
        other_scores(assessment, predictor.task),
    )
    guard = assessment.referral.guard
    # A tightened threshold gives the same reason, and then a score did decide.
    is_checking = guard is not None and guard.state == "checking"
    if "held" in assessment.referral.reasons and not is_checking:
        # The image is referred whatever its scores, so none is shown against a threshold.
        deciding, others = [], [replace(gauge, threshold=None) for gauge in deciding] + others
    _, policy = predictor.bundle.policy(assessment.referral.policy)
    return ResultCard(
        id,
        name,
        assessment,
        preview,
        predictor.task.evidence(pixels, assessment, policy),
        predictor.task,
        deciding,
        others,
    )


def checks(assessment: AnyAssessment, task: Task) -> list[Gauge]:
    """What the policy compared with a threshold. Those that referred the image come first."""
    referral, novelty = assessment.referral, assessment.novelty
    # A screening policy that decides by its band alone has a threshold that no score can pass.
    band_alone = referral.screening is not None and referral.threshold == 1
    gauges = [
        Gauge(name, score.meaning, referral.value, referral.threshold)
        for name, score in task.scores.items()
        if name == referral.score and not band_alone
    ]
    if novelty:
        gauges.append(Gauge("novelty", NOVELTY_MEANING, novelty.value, novelty.threshold))
    return sorted(gauges, key=lambda gauge: not gauge.above)


def other_scores(assessment: AnyAssessment, task: Task) -> list[Gauge]:
    """The scores that this model has and that decided nothing."""
    values = assessment.uncertainty.model_dump(exclude_none=assessment.samples == 1)
    return [
        Gauge(name, score.meaning, values[name])
        for name, score in task.scores.items()
        if name in values and name != assessment.referral.score
    ]
