"""The kinds of question that a model can answer. Each is a folder here, registered in this file.

A folder holds the `Task`, its `schemas.py`, the templates `card.html` and `editor.html`, and
`static/editor.js` and `static/style.css`. The client imports all tasks, so none may load a runtime.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict, cast

from pydantic import Field, TypeAdapter

from demur.tasks.classification import Classification
from demur.tasks.classification.schemas import Assessment, GivenLabel, Opinion, ShownLabel
from demur.tasks.multilabel import Multilabel
from demur.tasks.multilabel.schemas import (
    GivenLabels,
    MultilabelAssessment,
    MultilabelOpinion,
    ShownLabels,
)
from demur.tasks.regression import Regression
from demur.tasks.regression.schemas import (
    GivenValue,
    RegressionAssessment,
    RegressionOpinion,
    ShownValue,
)
from demur.tasks.segmentation import Segmentation
from demur.tasks.segmentation.schemas import (
    GivenMask,
    SegmentationAssessment,
    SegmentationOpinion,
    ShownMask,
)
from demur.tasks.task import Task

# What the package `demur` offers its users.
__all__ = ["Assessment", "MultilabelAssessment", "RegressionAssessment", "SegmentationAssessment"]

TaskName = Literal["classification", "segmentation", "regression", "multilabel"]
TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Segmentation, Regression, Multilabel)
}
# That of a manifest that names none.
DEFAULT_TASK: TaskName = "classification"

# Besides its fields, each reply has `classes` and `error_limit`, as its bundle does; `answer`;
# `label`, the predicted class if there is one; and `only`, which drops extras.
AnyAssessment = Annotated[
    Assessment | SegmentationAssessment | RegressionAssessment | MultilabelAssessment,
    Field(discriminator="task"),
]
AnyOpinion = Opinion | SegmentationOpinion | RegressionOpinion | MultilabelOpinion


class GivenTruth(GivenLabels, GivenMask, GivenValue, GivenLabel):
    """The fields in which a verdict gives the truth. Each task takes one of them."""


class ShownTruth(ShownLabels, ShownMask, ShownValue, ShownLabel):
    """The fields in which a case's history shows it."""


class TruthOptions(TypedDict, total=False):
    """The keywords in which a client gives any truth but a class."""

    value: float
    mask: str
    labels: Sequence[str]


REPLIES: TypeAdapter[AnyAssessment] = TypeAdapter(AnyAssessment)
TRUTH_FIELDS = tuple(GivenTruth.model_fields)
# Those that a history shows as they were given.
SMALL_TRUTH_FIELDS = tuple(field for field in TRUTH_FIELDS if field in ShownTruth.model_fields)


def open_task(
    name: str,
    classes: Sequence[str],
    error_limit: float | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Task:
    return TASKS[name](tuple(classes), error_limit, settings)


def task_of(reply: AnyAssessment) -> Task:
    """The task that a reply answered, which needs no bundle."""
    return open_task(reply.task, reply.classes, reply.error_limit)


def opinion_of(reply: AnyAssessment) -> AnyOpinion:
    return cast(AnyOpinion, TASKS[reply.task].opinion.model_validate(reply, from_attributes=True))
