"""The kinds of question that a model can answer."""

from collections.abc import Sequence

from demur.core.schemas.replies import AnyAssessment
from demur.tasks.classification import Classification
from demur.tasks.regression import Regression
from demur.tasks.segmentation import Segmentation
from demur.tasks.task import Task

# By the name in a bundle's manifest.
TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Segmentation, Regression)
}


def open_task(name: str, classes: Sequence[str], error_limit: float | None = None) -> Task:
    return TASKS[name](tuple(classes), error_limit)


def task_of(reply: AnyAssessment) -> Task:
    """The task that a reply answered, which needs no bundle."""
    return open_task(reply.task, reply.classes, reply.error_limit)
