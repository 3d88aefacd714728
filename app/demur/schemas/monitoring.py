"""What `/v1/stats` says."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from demur.schemas.assessment import ModelIdentity, Target

Signal = Literal["more_referrals", "fewer_referrals", "higher_scores", "lower_scores"]


class Share(BaseModel):
    count: int
    of: int
    rate: float | None
    low: float = Field(description="With `high`, an exact 95% interval.")
    high: float


class Promise(BaseModel):
    target: Target
    observed: Share
    open: int = Field(description="Cases that may still move the figure.")
    status: Literal["kept", "broken", "undecided"] = Field(
        description="`kept` if the interval is within the target even should every open case go "
        "against it; `broken` if it is above the target even should none."
    )


class Audits(BaseModel):
    error: Share = Field(description="Among accepted images, by the verdicts that hold now.")
    open: int
    disputed: int = Field(description="Counted as they stand until a second opinion comes.")
    overturned: int = Field(description="A second reviewer sided with the model.")
    unusable: int = Field(description="Left out of `error`.")


class Alarm(BaseModel):
    signal: Signal
    image: int = Field(description="How many images had been watched when it was raised.")
    raised_at: datetime
    cleared_at: datetime | None


class Drift(BaseModel):
    alarm: bool
    level: float = Field(description="Evidence of drift: the alarm is raised at 1.")
    images: int
    expected_referral_rate: float | None
    alarms: list[Alarm] = Field(description="The latest ten, newest first.")


class DriftEvent(BaseModel):
    model: ModelIdentity
    policy: str
    policy_version: str
    alarm: Alarm


class Agreement(BaseModel):
    """How often reviewers confirmed the model when it named this class."""

    label: str
    audits: Share
    referrals: Share


class PolicyStats(BaseModel):
    model: ModelIdentity
    policy: str
    policy_version: str
    served: bool = Field(description="False once this version has been replaced.")
    calibrated: bool = Field(description="False for requests that overrode `samples`.")
    images: int
    referred: int
    audits: Audits
    promises: list[Promise]
    drift: Drift | None = Field(description="Null when calibration left no figures to compare.")
    agreement: list[Agreement]


class Period(BaseModel):
    start: datetime
    images: int
    referred: int
    backlog: int = Field(description="Open cases at its end.")
    answered: int = Field(description="Cases that had their first verdict in it.")
    mean_wait_seconds: float | None


class Backlog(BaseModel):
    open: int
    disputed: int
    oldest_seconds: float | None


class Deliveries(BaseModel):
    waiting: int
    last_error: str | None


class Stats(BaseModel):
    since: datetime
    audit_rate: float
    images: int
    referred: int
    mean_wait_seconds: float | None
    backlog: Backlog
    webhook: Deliveries
    policies: list[PolicyStats] = Field(description="One a model version and policy version.")
    step_seconds: int
    timeline: list[Period]
