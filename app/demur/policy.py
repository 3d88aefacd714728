"""A stored rule that turns scores into a referral."""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from demur.results import Guarantee
from demur.scores import Floats, ScoreName, Summary
from demur.stopping import STOPPABLE, Stopping

Rule = Literal["mean", "median", "budget", "risk", "none"]
Flags = NDArray[np.bool_]

# In order of precedence: the first reason that holds explains the referral.
EXPLANATIONS = {
    "non_finite": "The model gave no usable numbers for this image, so a person should look.",
    "uncertified": "This policy has no certified threshold, so every image goes to a person.",
    "unfamiliar": "This image is unlike those the model learned from, so a person should look.",
    "class_always_referred": "Images that look like this class always go to a person.",
    "uncertain": "The model is too unsure of this image to decide alone.",
}
ACCEPTED = "The model is sure enough of this image to decide alone."


class _Stored(BaseModel):
    # An unknown field may be part of a newer rule, and ignoring it could accept what it refers.
    model_config = ConfigDict(frozen=True, extra="forbid")


class Budget(_Stored):
    max_referred: float = Field(gt=0, lt=1)
    confidence: float = Field(gt=0, lt=1)

    def describe(self) -> str:
        return (
            f"With {self.confidence * 100:g}% confidence, "
            f"at most {self.max_referred * 100:g}% of images are referred."
        )


class Evidence(_Stored):
    """What the policy did on the images that it was fitted on."""

    images: int = Field(ge=0)
    referred: int = Field(ge=0)
    wrongly_accepted: int = Field(ge=0)
    unit: Literal["image", "group"] = Field(description="`group`: one image a group was counted.")
    score_edges: tuple[FiniteFloat, ...] = Field(description="Deciles of the deciding score.")
    score_counts: tuple[int, ...] = Field(
        description="Images up to and including each edge, past the one before; then the rest."
    )


class Policy(_Stored):
    rule: Rule
    score: ScoreName
    thresholds: dict[ScoreName, FiniteFloat | None]
    unfamiliar_above: FiniteFloat | None = None
    always_refer: tuple[str, ...] = ()
    stopping: Stopping | None = None
    # What was asked for. It is promised only if `certified`.
    guarantee: Guarantee | None = None
    budget: Budget | None = None
    shortfall: str | None = Field(None, description="Why there is no threshold, if there is none.")
    evidence: Evidence | None = None

    @model_validator(mode="after")
    def _check_score(self) -> Self:
        if self.score not in self.thresholds:
            raise ValueError(f"there is no threshold for the deciding score {self.score}")
        if self.stopping and self.score not in STOPPABLE:
            raise ValueError(f"{self.score} cannot stop early")
        return self

    @property
    def threshold(self) -> float | None:
        return self.thresholds[self.score]

    @property
    def certified(self) -> bool:
        return self.threshold is not None

    def describe(self) -> str:
        if not self.certified:
            return f"Refers every image. {self.shortfall or ''}".strip()
        if promise := self.guarantee or self.budget:
            early = " It stops drawing once acceptance is clear." if self.stopping else ""
            return promise.describe() + early
        return f"Refers above the {self.rule} score of misclassified images; promises nothing."

    def reasons(
        self, summary: Summary, unfamiliarity: Floats | None, classes: Sequence[str]
    ) -> dict[str, Flags]:
        """For each reason that this policy can give, the images that it holds for."""
        return self.reasons_from(
            summary.scores[self.score], summary.predicted, unfamiliarity, classes
        )

    def reasons_from(
        self,
        values: Floats,
        predicted: NDArray[np.int64],
        unfamiliarity: Floats | None,
        classes: Sequence[str],
    ) -> dict[str, Flags]:
        reasons = {"non_finite": ~np.isfinite(values)}
        if self.threshold is None:
            reasons["uncertified"] = np.ones(len(values), dtype=bool)
        if self.unfamiliar_above is not None:
            if unfamiliarity is None:
                raise ValueError("This policy needs the bundle's check for unfamiliar images.")
            reasons["non_finite"] |= ~np.isfinite(unfamiliarity)
            reasons["unfamiliar"] = unfamiliarity > self.unfamiliar_above
        if self.always_refer:
            listed = np.array([name in self.always_refer for name in classes])
            reasons["class_always_referred"] = listed[predicted]
        if self.threshold is not None:
            reasons["uncertain"] = values > self.threshold
        return reasons


def any_reason(reasons: dict[str, Flags]) -> Flags:
    return np.asarray(np.any(list(reasons.values()), axis=0))


UNCALIBRATED_NAME = "uncalibrated"
UNCALIBRATED = Policy(
    rule="none",
    score="predictive_entropy",
    thresholds={"predictive_entropy": None},
    shortfall="The model has no policy yet; add one with `demur calibrate`.",
)
