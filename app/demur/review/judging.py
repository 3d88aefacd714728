"""Checking a verdict against its task, and finding whether it confirms the model's answer.

This is done once, when the verdict is given. Every count then reads the stored result.
"""

from dataclasses import dataclass

import numpy as np

from demur.core.errors import OptionError
from demur.review.case_state import Finding
from demur.review.schemas import Verdict
from demur.tasks import AnyAssessment
from demur.tasks.task import Answer, Task


@dataclass(frozen=True)
class Judged:
    finding: Finding
    agrees: bool
    # The truth, if it is too large for the finding, which then names it.
    attachment: str | None = None
    covered: bool | None = None


@dataclass(frozen=True)
class ModelAnswer:
    task: Task
    answer: Answer
    # None for an image with no case, of which only the answer is kept.
    reply: AnyAssessment | None = None

    @property
    def pixels(self) -> int:
        """Of the pictures that judging decodes, if any."""
        return self.task.pixels_to_judge(self.answer)

    def judge(self, verdict: Verdict) -> Judged:
        task = self.task
        if verdict.outcome != "label":
            covered = None if verdict.outcome == "unusable" else self._covers(None)
            return Judged(Finding(verdict.outcome), agrees=False, covered=covered)
        if getattr(verdict, task.truth_field) is None:
            raise OptionError(
                f"This is a {task.name} model, so a verdict gives a {task.truth_field}.",
                code="wrong_task",
            )
        truth = task.check_truth(verdict.truth, self.answer)
        stored, attachment = task.split_truth(truth)
        finding = Finding(verdict.outcome, stored)
        return Judged(finding, not self.is_wrong(truth), attachment, self._covers(truth))

    def _covers(self, truth: Answer) -> bool | None:
        return None if self.reply is None else self.task.covers(self.reply, truth)

    def is_wrong(self, truth: Answer) -> bool:
        """With no truth, no answer fits the image, so any is wrong."""
        pair = np.fromiter([self.answer, truth], dtype=object)
        return truth is None or bool(self.task.is_wrong(pair[:1], pair[1:]).all())
