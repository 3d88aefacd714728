"""An assessment as a reviewer sees it: without its referral, which would give an audit away."""

from pydantic import BaseModel, Field

from demur.core.schemas.assessment import ClassProbability, Uncertainty
from demur.core.schemas.regression import Deviations, Estimate
from demur.core.schemas.replies import AnyAssessment


class Opinion(BaseModel):
    prediction: ClassProbability
    probabilities: dict[str, float | None]
    prediction_set: tuple[str, ...] | None = None
    uncertainty: Uncertainty


class SegmentationOpinion(BaseModel):
    areas: dict[str, float | None]
    uncertainty: Uncertainty
    mask: str = Field(description="A base64 grey PNG of class numbers, counted from 0.")
    maps: dict[str, str] | None = Field(description="The map of `predictive_entropy`.")
    map_ranges: dict[str, float] | None


class RegressionOpinion(BaseModel):
    prediction: Estimate
    uncertainty: Deviations


AnyOpinion = Opinion | SegmentationOpinion | RegressionOpinion
OPINIONS: dict[str, type[AnyOpinion]] = {
    "classification": Opinion,
    "segmentation": SegmentationOpinion,
    "regression": RegressionOpinion,
}


def opinion_of(assessment: AnyAssessment) -> AnyOpinion:
    return OPINIONS[assessment.task].model_validate(assessment, from_attributes=True)
