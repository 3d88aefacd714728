"""What is sent about findings: the reply, the opinion that a reviewer sees, and the truth."""

from collections.abc import Collection
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from demur.core.assessment import (
    BaseOpinion,
    BaseReply,
    ModelIdentity,
    Novelty,
    Referral,
    Uncertainty,
)
from demur.core.text import Storable
from demur.tasks.classification.schemas import Draws
from demur.tasks.multilabel.boxes import Box

MOST_FINDINGS = 10_000


def _of_detectors(description: str) -> Any:
    return Field(
        None, description=f"Only from a detector. {description}", exclude_if=lambda v: v is None
    )


class MultilabelAssessment(BaseReply):
    id: str = Field(examples=["9b1c0e6f2a7d4c58b3e1f0a2d4c6e8b0"])
    task: Literal["multilabel"] = "multilabel"
    model: ModelIdentity
    samples: int = Field(description="T, the number of draws.", examples=[100])
    labels: tuple[str, ...] | None = Field(
        description="The findings whose probability is above their cut. Empty if the image has "
        "none; null if the model gave no usable numbers.",
        examples=[["crack"]],
    )
    probabilities: dict[str, float | None] = Field(
        description="Each is for its own finding, so they need not add up to 1.",
        examples=[{"crack": 0.91, "dent": 0.12}],
    )
    cuts: dict[str, float] = Field(examples=[{"crack": 0.5, "dent": 0.3}])
    boxes: tuple[Box, ...] | None = _of_detectors("At least one for each of `labels`.")
    width: int | None = _of_detectors("Of the upright image.")
    height: int | None = _of_detectors("Of the upright image.")
    uncertainty: Uncertainty = Field(description="Of the most doubtful finding.")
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
    def answer(self) -> tuple[str, ...] | None:
        return None if self.labels is None else tuple(sorted(self.labels))

    @property
    def label(self) -> None:
        return None

    def only(self, include: Collection[str]) -> Self:
        kept = super().only(include)
        return kept if "draws" in include else kept.model_copy(update={"draws": None})


class MultilabelOpinion(BaseOpinion):
    labels: tuple[str, ...] | None
    probabilities: dict[str, float | None]
    cuts: dict[str, float]
    boxes: tuple[Box, ...] | None = _of_detectors("As in the reply.")
    width: int | None = _of_detectors("Of the upright image.")
    height: int | None = _of_detectors("Of the upright image.")
    uncertainty: Uncertainty


class GivenLabels(BaseModel):
    labels: tuple[Storable, ...] | None = Field(
        None,
        max_length=MOST_FINDINGS,
        description="For several findings: all that the image has. An empty list says it has none.",
        examples=[None],
    )


class ShownLabels(BaseModel):
    labels: tuple[str, ...] | None = Field(
        None, description="Present for several findings.", exclude_if=lambda labels: labels is None
    )
