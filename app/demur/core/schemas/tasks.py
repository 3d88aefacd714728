"""What a bundle of each task may hold. The tasks' behaviour is in `demur.tasks`."""

import math
from dataclasses import dataclass
from typing import Literal

from demur.core.schemas.policy import CLASS_SCORES, SIX_SCORES, ScoreName

TaskName = Literal["classification", "segmentation", "regression"]


@dataclass(frozen=True)
class TaskForm:
    # How many classes it can have.
    classes: range
    scores: tuple[ScoreName, ...]
    usual_score: ScoreName
    # The largest `error_limit`, or None if "wrong" needs no limit.
    largest_limit: float | None = None
    # Whether an answer is one class, so that policies and tallies can go by class.
    answers_a_class: bool = False
    tiled: bool = False


TASK_FORMS: dict[TaskName, TaskForm] = {
    "classification": TaskForm(
        range(2, 2**31), CLASS_SCORES, "predictive_entropy", answers_a_class=True
    ),
    "segmentation": TaskForm(
        range(2, 256), (*SIX_SCORES, "expected_loss"), "expected_loss", 1, tiled=True
    ),
    "regression": TaskForm(range(1), ("epistemic", "aleatoric", "total"), "total", math.inf),
}
