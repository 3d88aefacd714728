"""What the rest of Demur needs from a task, and from each of its scores."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from demur.schemas.arrays import Flags, Floats, Indices
from demur.schemas.assessment import Assessment
from demur.schemas.cases import Verdict
from demur.schemas.policy import ScoreName

TaskTotals = TypeVar("TaskTotals")


@dataclass(frozen=True)
class Score(Generic[TaskTotals]):
    """One number an image, computed from a task's totals. Higher is more doubtful."""

    meaning: str
    compute: Callable[[TaskTotals], Floats]
    # How far each of (N, t, ...) draws pulls the score, as (N, t). Stopping early needs it.
    influence: Callable[[Floats], Floats] | None = None
    # Whether it measures how draws differ, and so does not exist for a single one.
    needs_draws: bool = True


@dataclass(frozen=True)
class Summary:
    """For each of N images: the model's answer, the mean of its draws, and every score."""

    predicted: Indices
    mean: Floats
    scores: dict[ScoreName, Floats]


class Totals(Protocol):
    """Running sums over the draws of some images. Their size does not depend on T."""

    # How many draws each image has had.
    counts: Indices

    def add(self, images: Indices, draws: Floats) -> None:
        """Take in the next (len(images), t, ...) draws of those images."""

    def summary(self) -> Summary: ...


class Task(Protocol):
    classes: tuple[str, ...]
    draw_shape: tuple[int, ...]
    scores: Mapping[ScoreName, Score[Any]]
    # The scores that every reply shows.
    shown_scores: tuple[ScoreName, ...]

    def to_draws(self, outputs: NDArray[np.floating]) -> Floats:
        """Turn a network's (N, t, ...) raw outputs into draws."""

    def totals(self, images: int) -> Totals:
        """Empty totals for that many images."""

    def reply(self, summary: Summary, row: int, draws: Floats | None, **common: Any) -> Assessment:
        """The reply for one image. `common` holds the fields that every task's reply has."""

    def check_verdict(self, verdict: Verdict) -> None:
        """Raise an `OptionError` if a reviewer's verdict is no answer to this task."""

    def is_wrong(self, answers: ArrayLike, truths: ArrayLike) -> Flags:
        """Whether each answer counts as an error. Every promise and audit is about this."""


def summarise(task: Task, draws: Floats) -> Summary:
    """The summary of (N, T, ...) draws that are all at hand."""
    totals = task.totals(len(draws))
    totals.add(np.arange(len(draws)), draws)
    return totals.summary()
