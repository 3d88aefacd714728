"""Which images count towards a target. Calibration, reports and the monitor all ask here."""

import numpy as np

from demur.core.schemas.arrays import Answers, Flags
from demur.core.schemas.assessment import Target
from demur.tasks.task import Task


def failures_and_trials(
    target: Target,
    task: Task,
    accepted: Flags,
    answers: Answers,
    truths: Answers,
    wrong: Flags | None = None,
) -> tuple[Flags, Flags]:
    """Mark the images that fail a target, and all those that its rate is a share of.

    The arrays have one shape. `answers` are those that the policy decided on; classes are given by
    number. `wrong` saves judging them again. Only `missed` has referred images among its trials.
    """
    wrongly_accepted = accepted & (task.is_wrong(answers, truths) if wrong is None else wrong)
    if target.label is None:
        return wrongly_accepted, accepted
    label = task.classes.index(target.label)
    match target.kind:
        case "error":
            trials = accepted & (answers == label)
        case "missed":
            trials = np.asarray(truths == label)
        case "false_negative":
            trials = accepted & (truths == label)
        case "false_positive":
            trials = accepted & (truths != label)
            # Mixing up two other classes does not lower this class's specificity.
            wrongly_accepted &= answers == label
    return wrongly_accepted & trials, trials
