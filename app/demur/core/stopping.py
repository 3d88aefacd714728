"""Stopping early: no more draws once it is clear that an image will be accepted."""

import numpy as np

from demur.core.decision import Looks
from demur.core.schemas.arrays import Floats
from demur.core.schemas.policy import ScoreName, Stopping
from demur.tasks.task import Summary, Task


def early_look(
    task: Task, stopping: Stopping, score: ScoreName, summary: Summary, draws: Floats
) -> Looks:
    """A look at the first (N, t, ...) draws, given with their summary.

    Its bound lies some standard errors (by the delta method) above the score so far. Where further
    passes are to come, that score is first scaled up by the policy's headroom.
    """
    influence = task.scores[score].influence
    if influence is None:
        raise ValueError(f"{score} cannot stop early.")
    standard_error = influence(draws).std(axis=1, ddof=1) / np.sqrt(draws.shape[1])
    look = Looks.final(summary, score)
    margin = stopping.standard_errors * standard_error[:, None]
    return Looks(look.values, stopping.headroom * look.values + margin, look.predicted)
