"""What is sent about a mask: the reply, the opinion that a reviewer sees, and the truth."""

from collections.abc import Collection
from typing import Literal, Self

from pydantic import BaseModel, Field

from demur.core.assessment import (
    BaseOpinion,
    BaseReply,
    ModelIdentity,
    Novelty,
    Referral,
    Uncertainty,
)
from demur.core.policy import SIX_SCORES, ScoreName

# The map that pages lay over an image.
DOUBT: ScoreName = "predictive_entropy"


def maps_named(include: Collection[str]) -> tuple[ScoreName, ...]:
    if "maps" in include:
        return SIX_SCORES
    return (DOUBT,) if "doubt" in include else ()


def _absent(value: object) -> bool:
    return value is None


class SegmentationAssessment(BaseReply):
    id: str = Field(examples=["9b1c0e6f2a7d4c58b3e1f0a2d4c6e8b0"])
    task: Literal["segmentation"] = "segmentation"
    model: ModelIdentity
    samples: int = Field(description="T, the number of draws.", examples=[20])
    width: int = Field(description="Of the upright image, its mask and its maps.", examples=[512])
    height: int = Field(examples=[384])
    areas: dict[str, float | None] = Field(
        description="Each class's share of the pixels, in the order of the classes' numbers.",
        examples=[{"background": 0.86, "nucleus": 0.14}],
    )
    min_dice: float = Field(description="A mask with a lower Dice is wrong.", examples=[0.8])
    uncertainty: Uncertainty = Field(description="Means over the pixels.")
    novelty: Novelty | None = Field(
        None, description="Null under a policy that does not check for unfamiliar images."
    )
    referral: Referral
    mask: str | None = Field(
        None,
        description="On request: a base64 grey PNG of class numbers, counted from 0.",
        exclude_if=_absent,
    )
    maps: dict[str, str] | None = Field(
        None, description="On request: a base64 grey PNG for each score.", exclude_if=_absent
    )
    map_ranges: dict[str, float] | None = Field(
        None, description="The score that white stands for. Black is 0.", exclude_if=_absent
    )

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.areas)

    @property
    def error_limit(self) -> float:
        return self.min_dice

    @property
    def answer(self) -> str:
        if self.mask is None:
            raise ValueError("This reply was made without its mask.")
        return self.mask

    @property
    def label(self) -> None:
        return None

    def only(self, include: Collection[str]) -> Self:
        maps, ranges = self.maps or {}, self.map_ranges or {}
        names = [name for name in maps_named(include) if name in maps]
        kept = {
            "mask": self.mask if "mask" in include else None,
            "maps": {name: maps[name] for name in names} or None,
            "map_ranges": {name: ranges[name] for name in names} or None,
        }
        return super().only(include).model_copy(update=kept)


class SegmentationOpinion(BaseOpinion):
    areas: dict[str, float | None]
    uncertainty: Uncertainty
    mask: str = Field(description="A base64 grey PNG of class numbers, counted from 0.")
    maps: dict[str, str] | None = Field(description="The map of `predictive_entropy`.")
    map_ranges: dict[str, float] | None


class GivenMask(BaseModel):
    mask: str | None = Field(
        None,
        description="For segmentation: a base64 PNG of class numbers, of the upright image's size.",
        examples=[None],
    )


class ShownMask(BaseModel):
    mask_sha256: str | None = Field(
        None,
        description="Present for segmentation. It is that of the file at `/v1/cases/{id}/mask`.",
        exclude_if=_absent,
    )
