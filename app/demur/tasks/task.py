"""What the rest of Demur asks of a task. Nothing outside a task's folder knows which it has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, ConfigDict

from demur.cells import loose_spelling
from demur.core.arrays import Answers, Flags, Floats, Indices
from demur.core.assessment import HEATMAP, Referral
from demur.core.decision import Looks, Summary
from demur.core.errors import OptionError
from demur.core.policy import Combination, Policy, ScoreName, Stopping, StudyRule
from demur.images import Images, Pixels, Placement, Preprocessing
from demur.tables import Cell
from demur.tasks.showing import Evidence, Output
from demur.tasks.totals import Score, Totals

if TYPE_CHECKING:
    from demur.tasks import AnyAssessment, TaskName

# A reply of the task's own type. Each task narrows it.
Reply = Any
# One image's answer or truth: a class, a number, a mask as text, or a sorted set of classes.
Answer = str | float | tuple[str, ...] | None
# `label` is for any truth that a task takes.
Outcome = Literal["label", "none_of_these", "unusable"]
WIDEST_NAME = 40
CLASSES_IN_A_MESSAGE = 12


class TaskSettings(BaseModel):
    """A manifest's `task_settings`: what else decides a model's answers. Most tasks have none."""

    model_config = ConfigDict(frozen=True, extra="forbid")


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
    # Those of the task's `further_outputs` that the trunk has, each with a row for every image.
    further: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    # Where each image's pixels lie in its upload. Only a reply is given these.
    placements: Sequence[Placement] = ()


# Runs the network on (N, H, W, C) bytes, and folds their draws into the task's totals.
Fold = Callable[[Pixels], Sampled]


class Task(ABC):
    name: ClassVar["TaskName"]
    # How many classes a model can have.
    class_counts: ClassVar[range]
    # The largest `error_limit`, or None if "wrong" needs no limit.
    largest_limit: ClassVar[float | None] = None
    settings_form: ClassVar[type[TaskSettings]] = TaskSettings
    scores: ClassVar[Mapping[ScoreName, Score[Any]]]
    # The one that decides unless a policy names another, and those that every reply shows.
    usual_score: ClassVar[ScoreName]
    shown_scores: ClassVar[tuple[ScoreName, ...]]
    # What a reply holds only on request, besides the heatmap that every task has; and which of
    # that a reviewer and the upload page need.
    extras: ClassVar[tuple[str, ...]] = ()
    for_review: ClassVar[tuple[str, ...]] = ()
    for_page: ClassVar[tuple[str, ...]] = ()
    # A reply as a reviewer sees it: without its referral, which would give an audit away.
    opinion: ClassVar[type[BaseModel]]
    # The field of a verdict, and the column of a table, that holds the truth.
    truth_field: ClassVar[str]
    # The tensors of the Open Inference Protocol, and the pictures of `demur predict --out`.
    outputs: ClassVar[Mapping[str, Output]]
    # The cells that it adds to the upload page's table, and the size of that page's picture.
    page_columns: ClassVar[tuple[str, ...]] = ()
    preview_side: ClassVar[int] = 384
    # How many axes a network's output has, with the one for images.
    output_rank: ClassVar[int] = 2
    # What a reply uses of a trunk beside the draws, if the trunk has an output of that name.
    further_outputs: ClassVar[tuple[str, ...]] = ()
    # If so, given scores must sum to 1, and the totals must `merge` what a GPU has summed up.
    draws_are_softmax: ClassVar[bool] = False
    # The ways in which a study's images can be joined, the usual one first.
    combinations: ClassVar[tuple[Combination, ...]] = ()
    # Of one draw of one image. Empty where draws are too large to keep.
    draw_shape: tuple[int, ...] = ()
    # The classes that a whole image can have, by which policies and counts can go.
    labels: tuple[str, ...] = ()

    def __init__(
        self,
        classes: tuple[str, ...],
        error_limit: float | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """Only making replies needs the settings. All that reads a reply must work without."""
        self.classes, self.error_limit = classes, error_limit
        self.settings = self.settings_form.model_validate(settings or {})

    @property
    def picks_one_label(self) -> bool:
        """Whether each image has exactly one of `labels`."""
        return bool(self.labels) and self.draws_are_softmax

    # What a bundle and a request may hold.

    def check_model(self, preprocessing: Preprocessing | None, views: int) -> None:
        """Raise a `ValueError` if a model of this task cannot be like that."""
        if len(self.classes) not in self.class_counts:
            raise ValueError(f"{self.name} cannot have {len(self.classes)} classes")
        if self.largest_limit is None:
            if self.error_limit is not None:
                raise ValueError(f"{self.name} has no error_limit")
        elif self.error_limit is None:
            raise ValueError(f"{self.name} needs an error_limit")
        elif self.error_limit > self.largest_limit:
            raise ValueError(f"error_limit is above {self.largest_limit:g}")
        self._check_input(preprocessing, views)

    def _check_input(self, preprocessing: Preprocessing | None, views: int) -> None:
        if preprocessing and preprocessing.tile_margin is not None:
            raise ValueError(f"{self.name} has no tile_margin")

    def check_extras(self, include: Collection[str]) -> None:
        offered = (*self.extras, HEATMAP)
        unknown = sorted(set(include) - set(offered))
        if unknown:
            raise OptionError(
                f"A {self.name} reply cannot include '{unknown[0]}'; it can include "
                f"{', '.join(offered)}.",
                code="wrong_task",
            )

    # From draws to a reply.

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

    def early_look(
        self, stopping: Stopping, score: ScoreName, summary: Summary, draws: Floats
    ) -> Looks:
        """A look at the first (N, t, ...) draws, given with their summary."""
        influence = self.scores[score].influence
        if influence is None:
            raise ValueError(f"{score} cannot stop early.")
        return Looks.early(summary, score, stopping, influence(draws))

    @abstractmethod
    def reply(
        self,
        step: Sampled,
        row: int,
        fitted: Policy | None,
        include: Collection[str],
        **common: Any,
    ) -> "AnyAssessment":
        """The reply for one image. `common` holds the fields that every task's reply has.

        `fitted` is the policy, unless it was fitted for another number of draws.
        """

    def moved(self, reply: Reply, before: Floats, after: Floats) -> Floats:
        """How far each of (N, ...) draws has left the reply's answer, compared with one before.

        A heatmap is made of this, unless `reply` has made one itself.
        """
        return np.asarray(np.abs(after - before).reshape(len(after), -1).sum(axis=1))

    @abstractmethod
    def describe_doubt(self, opinion: Any) -> str:
        """A sentence for a reviewer. Given only the `opinion`, it cannot give an audit away."""

    def caption(self, reply: Reply) -> str:
        """The answer in a few words, to stand on one image of a study."""
        return " ".join(self.answer_text(reply).split())

    def most_suspect(self, draws: Floats, normal: str | None) -> Floats:
        """A study's (T, ...) draws by `any`, from those of its images. NaN must stay NaN."""
        return np.asarray(draws.max(axis=0))

    # The truth, and what is wrong.

    def truth_of_study(self, truths: Answers, rule: StudyRule) -> Any:
        """From those of its images. Raises a `ValueError` that says how they conflict."""
        return truths.mean()

    @property
    @abstractmethod
    def wrong_means(self) -> str:
        """A sentence that says when an answer is wrong."""

    @abstractmethod
    def is_wrong(self, answers: ArrayLike, truths: ArrayLike) -> Flags:
        """Whether each answer counts as an error. Every promise and audit is about this."""

    def has_label(self, truths: Answers, label: str) -> Flags:
        """Whether each truth or answer surely has that one of `labels`."""
        return np.zeros(truths.shape, dtype=bool)

    def lacks_label(self, truths: Answers, label: str) -> Flags:
        """Whether it surely has not. A truth may leave that open."""
        return ~self.has_label(truths, label)

    def answer_of(self, reply: Reply) -> Answer:
        """What a verdict is compared with. The reply must have the extras `for_review`."""
        answer: Answer = reply.answer
        return answer

    def covers(self, reply: Reply, truth: Answer) -> bool | None:
        """Whether the reply's prediction set or interval holds the truth. None with neither."""
        return None

    def check_truth(self, truth: Answer, answer: Answer) -> Answer:
        """A verdict's truth in its one standard form. `answer` is the model's.

        Raises an `OptionError` if it cannot be the truth about that image.
        """
        return truth

    def pixels_to_judge(self, answer: Answer) -> int:
        """The size of the pictures that judging decodes, for which memory must be set aside."""
        return 0

    def split_truth(self, truth: Answer) -> tuple[Answer, str | None]:
        """What a row stores of a truth; and if it is too large, the attachment that this names."""
        return truth, None

    def join_truth(self, stored: Answer, read_attachment: Callable[[str], str | None]) -> Answer:
        """The inverse of `split_truth`."""
        return stored

    def show_truth(self, stored: Answer) -> dict[str, Answer]:
        """Its fields in a case's history."""
        return {self.truth_field: stored}

    def read_truth(self, text: str) -> Answer:
        """The truth that someone means by a typed label, for a task that has `labels`."""
        if text in self.labels:
            return text
        alike = [name for name in self.labels if loose_spelling(name) == loose_spelling(text)]
        return alike[0] if len(alike) == 1 else text

    def shares_truths_with(self, other: "Task") -> bool:
        """Whether a verdict means the same to both."""
        return self.name == other.name

    def blank_picture(self, reply: Reply) -> str:
        """A base64 PNG that a reviewer can draw the truth on, which tells nothing of the answer."""
        raise OptionError(f"A {self.name} case has no mask.", code="wrong_task")

    # What the review queue sorts and filters by.

    def predicted_class(self, reply: Reply) -> str:
        """Its classes as a key of `core/labels.py`. Empty if the task or the reply has none."""
        return ""

    def favoured_class(self, reply: Reply) -> tuple[str, float | None] | None:
        """The class to suggest to a reviewer, with its probability, if one leads."""
        return None

    def second_probability(self, reply: Reply) -> float | None:
        """That of the second class, for a model with two."""
        return None

    def doubt(self, reply: Reply) -> float:
        """From 0 to 1, with the threshold at 0.5, to order cases across policies."""
        score = reply.referral.value or 0
        return rescaled_score(reply.referral, without_threshold=score / (score + 1))

    def worth(self, reply: Reply) -> float:
        """How much a verdict would teach, from 0 to 1."""
        return self.doubt(reply)

    # Tables, files and pages.

    @property
    def some_classes(self) -> str:
        """For a message."""
        more = ", ..." if len(self.classes) > CLASSES_IN_A_MESSAGE else ""
        return ", ".join(self.classes[:CLASSES_IN_A_MESSAGE]) + more

    @cached_property
    def name_width(self) -> int:
        """Of a column of classes, in a table of plain text."""
        return min(WIDEST_NAME, max(map(len, (*self.classes, "label"))))

    @abstractmethod
    def heading(self) -> str:
        """The titles over the answer, in a table of plain text."""

    @abstractmethod
    def answer_text(self, reply: Reply) -> str:
        """The answer, aligned with the heading."""

    def remark(self, reply: Reply) -> str:
        """Text of any length, for the end of the line."""
        return ""

    @abstractmethod
    def columns(self) -> list[str]:
        """The columns of `demur predict --format csv`."""

    def cells(self, reply: Reply) -> dict[str, Cell]:
        """Every figure by its column's name. A spreadsheet takes those that it has columns for."""
        referral, novelty = reply.referral, reply.novelty
        return {
            **referral.model_dump(include={"refer", "policy", "score", "value", "threshold"}),
            "reasons": " ".join(referral.reasons),
            "novelty": novelty and novelty.value,
            "novelty_threshold": novelty and novelty.threshold,
            **reply.uncertainty.model_dump(),
        }

    def export_cells(self, reply: Reply, truth: Any, folder: Path, case: str) -> tuple[Cell, Cell]:
        """An export's cells for the truth and the answer. It writes any file that they name."""
        return truth, reply.answer

    @abstractmethod
    def evidence(self, pixels: Pixels, reply: Reply, policy: Policy) -> Evidence:
        """What the upload page draws, from the model's pixels and a reply with `for_page`."""


def rescaled_score(referral: Referral, without_threshold: float) -> float:
    """The deciding score from 0 to 1, with its threshold at 0.5."""
    if referral.value is None or "unfamiliar" in referral.reasons:
        return 1
    if referral.threshold is None or referral.threshold <= 0:
        return without_threshold
    return referral.value / (referral.value + referral.threshold)


def summarise(task: Task, draws: Floats) -> Summary:
    """The summary of (N, T, ...) draws that are all at hand."""
    totals = task.totals(len(draws))
    totals.add(np.arange(len(draws)), draws)
    return totals.summary()
