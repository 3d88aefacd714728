"""What the upload page draws: the findings that are there, and those that came nearest."""

from dataclasses import dataclass

import numpy as np

from demur.images import Pixels
from demur.tasks.classification.evidence import Bar, bars_of
from demur.tasks.multilabel.schemas import MultilabelAssessment
from demur.tasks.multilabel.scores import around_cuts
from demur.tasks.showing import Seen

ABSENT_SHOWN = 6


@dataclass(frozen=True)
class ShownFindings:
    seen: Seen
    bars: list[Bar]
    # The finding that lies nearest to its cut.
    most_doubtful: str = ""

    @property
    def has_answer(self) -> bool:
        return bool(self.bars)


def shown_findings(pixels: Pixels, reply: MultilabelAssessment) -> ShownFindings:
    if reply.draws is None or reply.labels is None:
        return ShownFindings(Seen.of(pixels), [])
    mean, cuts = np.array([*reply.probabilities.values()]), np.array([*reply.cuts.values()])
    sides = around_cuts(mean, cuts)
    shown = np.argsort(-sides[:, 1], kind="stable")[: len(reply.labels) + ABSENT_SHOWN]
    nearest = reply.classes[sides.min(axis=1).argmax()]
    return ShownFindings(Seen.of(pixels), bars_of(reply.draws, shown), nearest)
