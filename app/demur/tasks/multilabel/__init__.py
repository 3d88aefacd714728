"""Naming every finding that an image has: none, one or several of K, where K may be 1.

The network gives K logits a draw, and a draw is the sigmoid of each: (N, t, K).

**Cuts.** A finding is in the answer if the mean of its draws is above its cut. The cuts are the
manifest's `task_settings`, `{"cuts": [K numbers]}`, and all 0.5 without. They change the answers,
so they are part of the model's version, and must be chosen on images that certify nothing. A
reply's probabilities are the plain means, whatever the cuts. `scores.py` says how doubt uses them.

**An answer or a truth** is a sorted tuple of names, and an array of them has the type `object`. The
empty tuple says that the image has no finding. None is no answer: the network gave NaN. An answer
is wrong if it differs from the truth in any finding.

**A truth with unknown findings** is a `PartlyKnown`. `truths_of` makes truths from an (N, K) table
of `PRESENT`, `ABSENT` and `UNKNOWN`, and `marks_of` turns truths or answers back. Unknown never
helps a promise. For a limit on all errors, such an image is wrong whatever the answer. For a limit
on one finding, only that finding matters: where it is unknown, the image counts if it could be a
failure, and then as one. A reviewer's verdict has no unknown findings.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from demur.cells import squashed
from demur.core.arrays import Answers, Flags, Floats
from demur.core.assessment import Uncertainty, finite_or_none
from demur.core.decision import Looks, Summary
from demur.core.errors import OptionError
from demur.core.labels import as_key, in_a_cell
from demur.core.policy import SIX_SCORES, Policy, ScoreName, Stopping, StudyRule
from demur.images import Pixels
from demur.tables import Cell
from demur.tasks.classification.schemas import Draws
from demur.tasks.multilabel.boxes import BOXES, boxes_of
from demur.tasks.multilabel.evidence import ShownFindings, shown_findings
from demur.tasks.multilabel.schemas import MultilabelAssessment, MultilabelOpinion
from demur.tasks.multilabel.scores import SCORES, FindingTotals, early_bound, names_where
from demur.tasks.showing import REFERRAL_OUTPUTS, Output, score_outputs
from demur.tasks.task import Answer, Sampled, Task, TaskSettings

PRESENT, ABSENT, UNKNOWN = 1, 0, -1
USUAL_CUT = 0.5
# A heatmap also shows a finding whose probability is this share of its cut.
SUSPECTED_SHARE = 0.25
TINY = 1e-9
# What a typed label may hold besides names.
SEPARATORS = "|;,"
WORDS_FOR_NO_FINDING = ("nofinding", "nofindings", "none")
Marks = NDArray[np.int8]


@dataclass(frozen=True)
class PartlyKnown:
    """The findings that are in neither tuple are absent."""

    present: tuple[str, ...]
    unknown: tuple[str, ...]


class FindingSettings(TaskSettings):
    cuts: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = ()


def _log_odds(probabilities: Floats) -> Floats:
    within = probabilities.clip(TINY, 1 - TINY)
    return np.asarray(np.log(within / (1 - within)))


def _in_answer(reply: MultilabelAssessment) -> list[bool]:
    return [name in (reply.labels or ()) for name in reply.probabilities]


OUTPUTS = {
    "probabilities": Output("FP64", lambda reply: [*reply.probabilities.values()], "classes"),
    "labels": Output("BOOL", _in_answer, "classes"),
    **score_outputs(SIX_SCORES),
    **REFERRAL_OUTPUTS,
}


class Multilabel(Task):
    name = "multilabel"
    class_counts = range(1, 2**31)
    settings_form = FindingSettings
    settings: FindingSettings
    scores = SCORES
    usual_score = "predictive_entropy"
    shown_scores = SIX_SCORES
    extras = for_page = ("draws",)
    further_outputs = (BOXES,)
    opinion = MultilabelOpinion
    truth_field = "labels"
    combinations = ("any", "mean")
    outputs = OUTPUTS
    page_columns = ("labels",)

    def __init__(
        self,
        classes: tuple[str, ...],
        error_limit: float | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(classes, error_limit, settings)
        self.draw_shape = (len(classes),)
        self.labels = classes
        self.cuts: Floats = np.array(self.settings.cuts or [USUAL_CUT] * len(classes))
        if len(self.cuts) != len(classes):
            raise ValueError(f"there are {len(self.cuts)} cuts for {len(classes)} findings")

    def to_draws(self, outputs: NDArray[np.floating]) -> Floats:
        # The sigmoid, in a form that cannot overflow.
        with np.errstate(invalid="ignore"):
            return np.asarray(np.exp(-np.logaddexp(0, -outputs.astype(np.float64))))

    def totals(self, images: int) -> FindingTotals:
        return FindingTotals(images, self.classes, self.cuts)

    def early_look(
        self, stopping: Stopping, score: ScoreName, summary: Summary, draws: Floats
    ) -> Looks:
        """Any finding may yet become the most doubtful, so each gets its own margin."""
        look = Looks.final(summary, score)
        bound = early_bound(score, draws, self.cuts, stopping.standard_errors)[:, None]
        return Looks(look.values, (stopping.headroom - 1) * look.values + bound, look.predicted)

    def reply(
        self,
        step: Sampled,
        row: int,
        fitted: Policy | None,
        include: Collection[str],
        **common: Any,
    ) -> MultilabelAssessment:
        summary = step.summary
        answer, mean = summary.predicted[row], map(finite_or_none, summary.mean[row].tolist())
        if "draws" in include:
            common["draws"] = Draws.of(self.classes, step.draws[row, : step.counts[row]])
        if BOXES in step.further:
            place = step.placements[row]
            boxes = boxes_of(step.further[BOXES][row], self.classes, answer or (), place)
            common |= {"boxes": boxes, "width": place.width, "height": place.height}
        scores = {name: finite_or_none(summary.scores[name][row]) for name in SIX_SCORES}
        return MultilabelAssessment(
            labels=None if answer is None else tuple(filter(answer.__contains__, self.classes)),
            probabilities=dict(zip(self.classes, mean, strict=True)),
            cuts=dict(zip(self.classes, self.cuts.tolist(), strict=True)),
            uncertainty=Uncertainty(**scores),
            **common,
        )

    def moved(self, reply: MultilabelAssessment, before: Floats, after: Floats) -> Floats:
        """The fall in the log-odds of the findings that it sees or suspects, or else the next."""
        nearness = np.array(list(reply.probabilities.values()), np.float64) / self.cuts
        chosen = nearness >= min(SUSPECTED_SHARE, nearness.max())
        fall = _log_odds(before[chosen]) - _log_odds(after[:, chosen])
        # One finding's rise must not hide another's fall.
        return np.asarray(fall.clip(0).sum(axis=1))

    def describe_doubt(self, opinion: MultilabelOpinion) -> str:
        known = {name: value for name, value in opinion.probabilities.items() if value is not None}
        if not known:
            return "The model names no findings."
        cuts = np.array([opinion.cuts[name] for name in known])
        margins = np.abs(_log_odds(np.array(list(known.values()))) - _log_odds(cuts))
        name = list(known)[margins.argmin()]
        return (
            f"The model is least sure of '{name}', which it puts at {known[name]:.1%} and reports "
            f"above {opinion.cuts[name]:.1%}."
        )

    def caption(self, reply: MultilabelAssessment) -> str:
        return "" if reply.labels is None else self.remark(reply).strip() or "no findings"

    def truths_of(self, marks: ArrayLike) -> Answers:
        """N truths from an (N, K) table."""
        table = np.asarray(marks)
        truths = names_where(table == PRESENT, self.classes)
        unknown = names_where(table == UNKNOWN, self.classes)
        for row in np.flatnonzero((table == UNKNOWN).any(axis=1)):
            truths[row] = PartlyKnown(truths[row], unknown[row])
        return truths

    def marks_of(self, truths: Answers) -> Marks:
        """The table of truths or answers, with one more axis. Of None, nothing is known."""
        return np.stack([_marks(truths, name) for name in self.classes], axis=-1)

    def truth_of_study(self, truths: Answers, rule: StudyRule) -> Any:
        """It has what any image has, and lacks only what all are known to lack."""
        marks = self.marks_of(truths)
        joined = np.where((marks == PRESENT).any(axis=0), PRESENT, marks.min(axis=0))
        return self.truths_of(joined[None])[0]

    @property
    def wrong_means(self) -> str:
        return "An answer is wrong if it lacks a finding that is there, or has one that is not."

    def is_wrong(self, answers: ArrayLike, truths: ArrayLike) -> Flags:
        given = np.asarray(answers)
        return np.asarray((given != np.asarray(truths)) | np.equal(given, np.array(None)))

    def has_label(self, truths: Answers, label: str) -> Flags:
        return np.asarray(_marks(truths, label) == PRESENT)

    def lacks_label(self, truths: Answers, label: str) -> Flags:
        return np.asarray(_marks(truths, label) == ABSENT)

    def check_truth(self, truth: Answer, answer: Answer) -> Answer:
        assert isinstance(truth, tuple)
        for name in truth:
            if name not in self.classes:
                raise OptionError(
                    f"'{name[:100]}' is not one of this case's findings: {self.some_classes}.",
                    code="unknown_label",
                )
        return tuple(sorted(set(truth)))

    def read_truth(self, text: str) -> tuple[str, ...]:
        if text in self.classes:
            return (text,)
        if squashed(text) in WORDS_FOR_NO_FINDING:
            return ()
        separator = next((mark for mark in SEPARATORS if mark in text), SEPARATORS[0])
        # A stray separator leaves an empty name, which is refused like any other unknown one.
        names = map(super().read_truth, map(str.strip, text.split(separator)))
        return tuple(map(str, names))

    def shares_truths_with(self, other: Task) -> bool:
        """A verdict says nothing of a finding that its reviewer was not asked about."""
        return super().shares_truths_with(other) and set(self.classes) == set(other.classes)

    def predicted_class(self, reply: MultilabelAssessment) -> str:
        return as_key(reply.answer)

    def heading(self) -> str:
        return "findings"

    def answer_text(self, reply: MultilabelAssessment) -> str:
        return f"{'' if reply.labels is None else len(reply.labels):>8}"

    def remark(self, reply: MultilabelAssessment) -> str:
        found = [f"{name} {reply.probabilities[name]:.1%}" for name in reply.labels or ()]
        return f"  {', '.join(found)}" if found else ""

    def columns(self) -> list[str]:
        return [
            *("file", "labels", "refer", "reasons", "policy", *SIX_SCORES),
            *(f"p_{name}" for name in self.classes),
            *("novelty", "novelty_threshold", "error"),
        ]

    def cells(self, reply: MultilabelAssessment) -> dict[str, Cell]:
        return {
            **super().cells(reply),
            "labels": None if reply.labels is None else in_a_cell(reply.labels),
            **{f"p_{name}": value for name, value in reply.probabilities.items()},
        }

    def export_cells(
        self, reply: MultilabelAssessment, truth: tuple[str, ...], folder: Path, case: str
    ) -> tuple[Cell, Cell]:
        return in_a_cell(truth), None if reply.labels is None else in_a_cell(reply.labels)

    def evidence(
        self, pixels: Pixels, reply: MultilabelAssessment, policy: Policy
    ) -> ShownFindings:
        return shown_findings(pixels, reply)


def _marks(truths: Answers, label: str) -> Marks:
    def mark(truth: tuple[str, ...] | PartlyKnown | None) -> int:
        if isinstance(truth, PartlyKnown):
            return UNKNOWN if label in truth.unknown else mark(truth.present)
        if truth is None:
            return UNKNOWN
        return PRESENT if label in truth else ABSENT

    return np.fromiter(map(mark, truths.flat), np.int8, truths.size).reshape(truths.shape)
