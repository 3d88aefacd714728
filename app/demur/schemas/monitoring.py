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


class BudgetTarget(BaseModel):
    kind: Literal["referred"] = Field(description="The share of images that are referred.")
    label: None
    max: float

    def describe(self) -> str:
        return f"at most {self.max * 100:g}% of images are referred"


class Basis(BaseModel):
    """What a status rests on. It does not depend on the period that was asked for."""

    count: int
    of: int
    unknown: int = Field(description="Open, disputed or deleted, or a group with no audit.")
    low: float = Field(
        description="With `high`, bounds that hold however often one looks, and whatever the "
        "unknown ones turn out to be."
    )
    high: float
    days: int | None = Field(description="Null for all of this policy version's time.")


class Promise(BaseModel):
    target: Target | BudgetTarget
    unit: Literal["image", "group"] = Field(description="What the counts here are of.")
    observed: Share = Field(description="In the period that was asked for.")
    open: int = Field(description="Open and disputed cases that may still move `observed`.")
    status: Literal["kept", "broken", "undecided"] = Field(
        description="`kept` if the bounds in `basis` are within the target; `broken` if they are "
        "above it."
    )
    basis: Basis


class Audits(BaseModel):
    error: Share = Field(description="Among accepted images whose audit is closed.")
    open: int
    disputed: int = Field(description="Left out of `error` until a second opinion comes.")
    overturned: int = Field(description="A second reviewer sided with the model.")
    unusable: int = Field(description="Left out of `error`.")
    deleted: int = Field(description="Deleted while open or disputed.")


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
    backlog: int = Field(description="Open and disputed cases at its end.")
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
    as_of: datetime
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
