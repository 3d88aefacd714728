"""From a raw anomaly score, on any scale, to the probability that a part is not good."""

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from demur.core.arrays import Floats

# Far beyond this many spreads, all scores are equally strange, and none overflows.
MOST_SPREADS = 1e12


class AnomalyScale(BaseModel):
    """The log odds rise in a straight line with the score's `strangeness`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    # Of the scores of good parts.
    centre: FiniteFloat
    spread: FiniteFloat = Field(gt=0)
    slope: FiniteFloat = Field(gt=0)
    # The strangeness at which the odds are even.
    cut: FiniteFloat

    def strangeness(self, scores: Floats) -> Floats:
        """Spreads above the centre, but logarithmic further out, so that long tails stay apart."""
        with np.errstate(over="ignore"):
            spreads = (scores - self.centre) / self.spread
        return np.asarray(np.arcsinh(spreads.clip(-MOST_SPREADS, MOST_SPREADS)))

    def probabilities(self, scores: Floats) -> Floats:
        """Return (..., 2): the probability of a good part, and that of the other class."""
        log_odds = self.slope * (self.strangeness(scores) - self.cut)
        return np.exp(-np.logaddexp(0, np.stack([log_odds, -log_odds], axis=-1)))
