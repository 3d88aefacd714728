"""What is sent about a class: the reply, the opinion that a reviewer sees, and the truth."""

from collections.abc import Collection
from typing import Literal, Self

from pydantic import BaseModel, Field

from demur.core.arrays import Floats
from demur.core.assessment import (
    BaseOpinion,
    BaseReply,
    ModelIdentity,
    Novelty,
    Referral,
    Result,
    Uncertainty,
    finite_or_none,
)
from demur.core.text import Storable


class ClassProbability(Result):
    label: str = Field(examples=["cat"])
    probability: float | None = Field(examples=[0.58])


class Draws(Result):
    classes: tuple[str, ...]
    values: list[list[float | None]] = Field(description="T rows of K probabilities.")

    @classmethod
    def of(cls, classes: tuple[str, ...], draws: Floats) -> Self:
        values = [[finite_or_none(value) for value in draw] for draw in draws.tolist()]
        return cls(classes=classes, values=values)


class Assessment(BaseReply):
    id: str = Field(examples=["9b1c0e6f2a7d4c58b3e1f0a2d4c6e8b0"])
    task: Literal["classification"] = "classification"
    model: ModelIdentity
    samples: int = Field(description="T, the number of draws.", examples=[100])
    prediction: ClassProbability
    runner_up: ClassProbability = Field(examples=[{"label": "dog", "probability": 0.35}])
    probabilities: dict[str, float | None] = Field(
        examples=[{"cat": 0.58, "dog": 0.35, "frog": 0.07}]
    )
    prediction_set: tuple[str, ...] | None = Field(
        None,
        description="The classes that cannot be ruled out, likeliest first. It always holds the "
        "prediction. Null if the policy has no sets, or was not fitted for this T.",
        examples=[["cat", "dog"]],
    )
    uncertainty: Uncertainty
    novelty: Novelty | None = Field(
        None, description="Null under a policy that does not check for unfamiliar images."
    )
    referral: Referral
    draws: Draws | None = Field(
        None, description="Present only on request.", exclude_if=lambda draws: draws is None
    )

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.probabilities)

    @property
    def error_limit(self) -> None:
        return None

    @property
    def answer(self) -> str:
        return self.prediction.label

    @property
    def label(self) -> str:
        return self.prediction.label

    def only(self, include: Collection[str]) -> Self:
        kept = super().only(include)
        return kept if "draws" in include else kept.model_copy(update={"draws": None})


class Opinion(BaseOpinion):
    prediction: ClassProbability
    probabilities: dict[str, float | None]
    prediction_set: tuple[str, ...] | None = None
    uncertainty: Uncertainty


class GivenLabel(BaseModel):
    label: Storable | None = Field(None, description="For classification.", examples=["cat"])


class ShownLabel(BaseModel):
    label: str | None = Field(examples=["cat"])
