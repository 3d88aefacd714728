"""Checking a verdict against its task, and finding whether it confirms the model's answer.

This is done once, when the verdict is given. Every count then reads the stored result.
"""

import base64
import hashlib
from dataclasses import dataclass

from demur.errors import OptionError
from demur.review.case_state import Finding
from demur.schemas.cases import Answer, Verdict
from demur.tasks.task import Task


@dataclass(frozen=True)
class Judged:
    finding: Finding
    agrees: bool
    # In the form in which it is stored.
    mask: str | None = None


def judge(task: Task, verdict: Verdict, answer: Answer) -> Judged:
    if verdict.outcome != "label":
        return Judged(Finding(verdict.outcome), agrees=False)
    if getattr(verdict, task.truth_field) is None:
        raise OptionError(
            f"This is a {task.name} model, so a verdict gives a {task.truth_field}.",
            code="wrong_task",
        )
    verdict = task.check_verdict(verdict, answer)
    digest = verdict.mask and hashlib.sha256(base64.b64decode(verdict.mask)).hexdigest()
    finding = Finding(verdict.outcome, verdict.label, verdict.value, digest)
    return Judged(finding, not is_wrong(task, answer, verdict.truth), verdict.mask)


def is_wrong(task: Task, answer: Answer, truth: Answer) -> bool:
    """With no truth, no answer fits the image, so any is wrong."""
    return truth is None or bool(task.is_wrong([answer], [truth]).all())
