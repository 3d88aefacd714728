"""What the rest of Demur needs from a task, and from each of its scores."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from demur.core.errors import OptionError
from demur.core.schemas.arrays import Answers, Flags, Floats, Indices
from demur.core.schemas.cases import Answer, TruthField, Verdict
from demur.core.schemas.policy import Policy, ScoreName
from demur.core.schemas.replies import AnyAssessment
from demur.core.schemas.tasks import TASK_FORMS, TaskForm, TaskName
from demur.images import Images, Pixels, Preprocessing
from demur.runtime.class_sums import ClassSums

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

    predicted: Answers
    mean: Floats
    scores: dict[ScoreName, Floats]


@dataclass(frozen=True)
class Sampled:
    """What the draws of a few images came to."""

    summary: Summary
    # How many draws each image had, and the draws themselves as far as they were kept.
    counts: Indices
    draws: Floats
    unfamiliarity: Floats | None
    # One plain pass as a single draw, if it was asked for.
    plain: Floats | None = None
    # The (N, H, W) maps that were asked for.
    maps: dict[ScoreName, Pixels] = field(default_factory=dict)
    # The images' height and width, where the answer has them too.
    size: tuple[int, ...] = ()


# Runs the network on (N, H, W, C) bytes, and folds their draws into the task's totals.
Fold = Callable[[Pixels], Sampled]


class Totals(Protocol):
    """Running sums over the draws of some images. Their size does not depend on T."""

    # How many draws each image has had.
    counts: Indices

    def add(self, images: Indices, draws: Floats) -> None:
        """Take in the next (len(images), t, ...) draws of those images."""

    def summary(self) -> Summary: ...


class TotalsOfClasses(Totals, Protocol):
    def merge(self, images: Indices, sums: ClassSums) -> None:
        """Take in draws that were summed up on the device."""


class Task(ABC):
    name: ClassVar[TaskName]
    truth_field: ClassVar[TruthField]
    scores: Mapping[ScoreName, Score[Any]]
    # The scores that every reply shows.
    shown_scores: tuple[ScoreName, ...]
    # What a reply holds only on request, and which of that a reviewer needs.
    extras: tuple[str, ...] = ()
    for_review: tuple[str, ...] = ()
    # Of one draw of one image. Empty where draws are too large to keep.
    draw_shape: tuple[int, ...] = ()

    def __init__(self, classes: tuple[str, ...], error_limit: float | None = None) -> None:
        self.classes, self.error_limit = classes, error_limit

    @property
    def form(self) -> TaskForm:
        return TASK_FORMS[self.name]

    @property
    @abstractmethod
    def wrong_means(self) -> str:
        """A sentence that says when an answer is wrong."""

    def check_extras(self, include: Collection[str]) -> None:
        if unknown := sorted(set(include) - set(self.extras)):
            has = f"it can include {', '.join(self.extras)}" if self.extras else "it has no extras"
            raise OptionError(
                f"A {self.name} reply cannot include '{unknown[0]}'; {has}.", code="wrong_task"
            )

    def draw_size(self, batch_shape: tuple[int, ...]) -> int:
        """About how many numbers one draw of one image of such a batch has."""
        return math.prod(self.draw_shape)

    def sample(
        self, images: Images, form: Preprocessing | None, fold: Fold, include: Collection[str]
    ) -> Iterator[Sampled | None]:
        """Show the images to the network, and yield the result. Most tasks show them all at once.

        One that needs several runs yields None between them, where other work may have a turn.
        """
        yield fold(np.asarray(images))

    @abstractmethod
    def to_draws(self, outputs: NDArray[np.floating]) -> Floats:
        """Turn a network's (N, t, ...) raw outputs into draws."""

    @abstractmethod
    def totals(self, images: int) -> Totals:
        """Empty totals for that many images."""

    @abstractmethod
    def reply(
        self,
        step: Sampled,
        row: int,
        fitted: Policy | None,
        include: Collection[str],
        **common: Any,
    ) -> AnyAssessment:
        """The reply for one image. `common` holds the fields that every task's reply has.

        `fitted` is the policy, unless it was fitted for another number of draws.
        """

    def check_verdict(self, verdict: Verdict, answer: Answer) -> Verdict:
        """A verdict that has `truth_field`, as it is stored. `answer` is the model's.

        Raises an `OptionError` if it cannot be the truth about that image.
        """
        return verdict

    @abstractmethod
    def is_wrong(self, answers: ArrayLike, truths: ArrayLike) -> Flags:
        """Whether each answer counts as an error. Every promise and audit is about this."""


def summarise(task: Task, draws: Floats) -> Summary:
    """The summary of (N, T, ...) draws that are all at hand."""
    totals = task.totals(len(draws))
    totals.add(np.arange(len(draws)), draws)
    return totals.summary()
