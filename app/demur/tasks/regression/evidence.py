"""What the upload page draws: a value on a line, with its interval and the tolerance."""

import math
from dataclasses import dataclass

from demur.core.policy import Policy
from demur.images import Pixels
from demur.tasks.regression.schemas import RegressionAssessment
from demur.tasks.showing import Seen

# The share of the line's width that the wider of the two spans takes.
FILLED = 0.8


@dataclass(frozen=True)
class NumberLine:
    seen: Seen
    has_answer: bool
    # How often such an interval holds the true value.
    coverage: float | None
    # How far the interval or the tolerance reaches from the value, whichever is further.
    reach: float

    def place(self, offset: float) -> float:
        """From 0 to 1 along the line, with the value in the middle."""
        return 0.5 + FILLED * offset / (2 * self.reach)

    def text(self, value: float) -> str:
        """With enough digits to tell the value from the ends of its interval."""
        digits = 3 + max(0, math.ceil(math.log10(abs(value) / self.reach or 1)) - 1)
        return f"{float(f'{value:.{min(digits, 9)}g}'):,.12g}"


def number_line(pixels: Pixels, reply: RegressionAssessment, policy: Policy) -> NumberLine:
    value, ends = reply.prediction.value or 0, reply.prediction.interval or ()
    return NumberLine(
        Seen.of(pixels),
        reply.prediction.value is not None,
        policy.intervals.coverage if policy.intervals else None,
        max([reply.tolerance, *(abs(end - value) for end in ends)]),
    )
