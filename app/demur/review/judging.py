"""Checking a verdict against its task, and finding whether it confirms the model's answer.

This is done once, when the verdict is given. Every count then reads the stored result.
"""

import base64
import hashlib
import math
from dataclasses import dataclass

import numpy as np

from demur.core.errors import OptionError
from demur.core.schemas.cases import Answer, Verdict
from demur.core.schemas.replies import AnyAssessment
from demur.review.case_state import Finding
from demur.review.ranking import covers
from demur.tasks.task import Task
from demur.tasks.true_masks import mask_size


@dataclass(frozen=True)
class Judged:
    finding: Finding
    agrees: bool
    # In the form in which it is stored.
    mask: str | None = None
    covered: bool | None = None


@dataclass(frozen=True)
class ModelAnswer:
    task: Task
    answer: Answer
    # Given if it has a prediction set or an interval.
    reply: AnyAssessment | None = None

    @property
    def pixels(self) -> int:
        """Of the masks that are compared, if any."""
        return math.prod(mask_size(str(self.answer))) if self.task.truth_field == "mask" else 0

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
        verdict = task.check_verdict(verdict, self.answer)
        digest = verdict.mask and hashlib.sha256(base64.b64decode(verdict.mask)).hexdigest()
        truth = verdict.truth
        finding = Finding(verdict.outcome, digest or truth)
        return Judged(finding, not self.is_wrong(truth), verdict.mask, self._covers(truth))

    def _covers(self, truth: Answer) -> bool | None:
        return None if self.reply is None else covers(self.reply, truth)

    def is_wrong(self, truth: Answer) -> bool:
        """With no truth, no answer fits the image, so any is wrong."""
        pair = np.array([self.answer, truth], dtype=object)
        return truth is None or bool(self.task.is_wrong(pair[:1], pair[1:]).all())
