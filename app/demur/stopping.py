"""Stopping early: no more draws once it is clear that an image will be accepted."""

from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from demur.scores import Floats, ScoreName, entropy

# These depend on the mean of the draws alone, so a few draws say how far off they may be.
STOPPABLE: tuple[ScoreName, ...] = ("predictive_entropy", "least_confidence")


class Stopping(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    after: tuple[int, ...] = Field(description="The numbers of draws at which it may stop.")
    standard_errors: float = Field(ge=0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _check_rising(self) -> Self:
        if not self.after or self.after[0] < 2 or list(self.after) != sorted(set(self.after)):
            raise ValueError("after must rise, from 2 or more")
        return self

    def look(self, draws: Floats, score: ScoreName) -> tuple[Floats, Floats]:
        """The score of (N, t, K) draws so far, and the threshold that it clearly lies under."""
        mean = draws.mean(axis=1)
        # The delta method: each draw's pull on the score, through the mean.
        if score == "predictive_entropy":
            value = entropy(mean)
            pulls = np.einsum("ntk,nk->nt", draws, np.log(np.maximum(mean, 1e-300)))
        else:
            value = 1 - mean.max(axis=1)
            pulls = draws[np.arange(len(draws)), :, mean.argmax(axis=1)]
        standard_error = pulls.std(axis=1, ddof=1) / np.sqrt(draws.shape[1])
        return value, value + self.standard_errors * standard_error
