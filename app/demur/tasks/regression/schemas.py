"""What is sent about a number: the reply, the opinion that a reviewer sees, and the truth."""

from typing import Literal

from pydantic import BaseModel, Field

from demur.core.assessment import BaseOpinion, BaseReply, ModelIdentity, Novelty, Referral, Result


class Estimate(Result):
    value: float | None = Field(description="Null if it is not finite.", examples=[0.31])
    interval: tuple[float, float] | None = Field(
        description="It holds the true value as often as the policy says. Null if the policy has "
        "no intervals, or was not fitted for this T.",
        examples=[[0.12, 0.5]],
    )


class Deviations(Result):
    """Standard deviations, in the value's own unit. One that is not finite is null."""

    epistemic: float | None = Field(description="Between the draws.", examples=[0.03])
    aleatoric: float | None = Field(description="Of the noise that it learned.", examples=[0.11])
    total: float | None = Field(description="Of both together.", examples=[0.114])


class RegressionAssessment(BaseReply):
    id: str = Field(examples=["9b1c0e6f2a7d4c58b3e1f0a2d4c6e8b0"])
    task: Literal["regression"] = "regression"
    model: ModelIdentity
    samples: int = Field(description="T, the number of draws.", examples=[100])
    prediction: Estimate
    tolerance: float = Field(description="A value that is off by more is wrong.", examples=[0.25])
    uncertainty: Deviations
    novelty: Novelty | None = Field(
        None, description="Null under a policy that does not check for unfamiliar images."
    )
    referral: Referral

    @property
    def classes(self) -> tuple[str, ...]:
        return ()

    @property
    def error_limit(self) -> float:
        return self.tolerance

    @property
    def answer(self) -> float | None:
        return self.prediction.value

    @property
    def label(self) -> None:
        return None


class RegressionOpinion(BaseOpinion):
    prediction: Estimate
    uncertainty: Deviations


class GivenValue(BaseModel):
    value: float | None = Field(
        None, strict=True, allow_inf_nan=False, description="For regression.", examples=[None]
    )


class ShownValue(BaseModel):
    value: float | None = Field(
        None, description="Present for regression.", exclude_if=lambda value: value is None
    )
