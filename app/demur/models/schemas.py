"""A model's versions, their history, the challenger's trial and the long job, as they are sent."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from demur.core.costs import Costs, Prices
from demur.core.stats import Finding

Action = Literal["keep", "add", "promote", "rollback", "dismiss", "recalibrate"]
Role = Literal["in_service", "challenger", "earlier"]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Version(_Frozen):
    number: int = Field(ge=1, examples=[2])
    model_version: str = Field(
        description="As replies name it. Versions that differ only in policies share it.",
        examples=["3f9c1a7e"],
    )
    added_at: datetime


class VersionChange(_Frozen):
    at: datetime
    by: str = Field(examples=["maria"])
    action: Action = Field(description="`keep` made the plain folder the first version.")
    version: int = Field(description="The one added or dismissed, or else put in service.")
    note: str = ""

    def describe(self) -> str:
        sentence = {
            "keep": "Kept the store's folder as version {}.",
            "add": "Added version {}.",
            "promote": "Promoted version {}.",
            "rollback": "Rolled back to version {}.",
            "dismiss": "Dismissed version {}.",
            "recalibrate": "Put version {} in service, with other policies.",
        }[self.action]
        return f"{sentence.format(self.version)} {self.note}".strip()


class PolicyPromise(_Frozen):
    version: str = Field(examples=["b81d02c4"])
    description: str = Field(examples=["With 95% confidence, at most 2% of accepted images ..."])
    max_error: float | None = Field(description="Its guarantee for the overall error, if any.")
    referred: float | None = Field(description="The share, on the calibration images.")
    costs: Costs | None = Field(None, description="On labelled images, at its version's prices.")


class VersionDescription(_Frozen):
    number: int = Field(examples=[2])
    model_version: str = Field(examples=["3f9c1a7e"])
    added_at: datetime | None = Field(description="Null for a plain folder.")
    role: Role
    default_policy: str | None = Field(description="Null if the bundle is damaged.")
    policies: dict[str, PolicyPromise]
    prices: Prices | None = None
    objections: list[str] = Field(description="Why its promotion would have to be forced.")
    has_report: bool
    damage: str | None = None


class ErrorTarget(_Frozen):
    max_error: float = Field(examples=[0.03])
    based_on: str = Field(description="The policy that it is otherwise like.", examples=["risk-2"])
    referred: float = Field(description="The share, on the calibration images.", examples=[0.11])


class PairedCounts(_Frozen):
    finding: Finding = Field(description="About the challenger. It allows for repeated looks.")
    cases: int = Field(description="Those in which both versions' outcomes are known.")
    in_service: int
    challenger: int
    waiting: int = Field(description="Cases that may yet show a difference.")


class Comparison(_Frozen):
    error: PairedCounts = Field(description="Images that were accepted with a wrong answer.")
    workload: PairedCounts = Field(description="Images that were referred.")


class ModelVersions(_Frozen):
    name: str = Field(examples=["cifar10"])
    revision: int = Field(description="The number of changes so far.")
    versions: list[VersionDescription]
    rollback_to: int | None
    error_targets: list[ErrorTarget] = Field(description="Those that the one in service can take.")
    comparison: Comparison | None = None
    no_comparison: str | None = Field(None, description="Why a challenger has no comparison.")
    history: list[VersionChange]


class Job(_Frozen):
    model: str
    by: str
    started_at: datetime
    state: Literal["running", "done", "failed", "stopped"] = "running"
    failure: str | None = None
    progress: list[str] = Field([], description="The last lines that it printed.")
