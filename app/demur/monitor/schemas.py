"""What `/v1/stats` says, and holds as the API sends and takes them."""

from datetime import datetime
from typing import Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from demur.core.assessment import Guard, ModelIdentity, Target
from demur.core.costs import Costs, Prices
from demur.core.tags import describe_part, enclosing, part_of, tags_of
from demur.core.text import Note

Signal = Literal["more_referrals", "fewer_referrals", "higher_scores", "lower_scores"]


HoldCause = Literal["request", "errors", "unanswered", "new_tag"]


class HoldRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    note: Note | None = Field(None, examples=["The lamp was changed."])
    since: AwareDatetime | None = Field(
        None, description="When the trouble began. Default: as the audits suggest.", examples=[None]
    )


class Hold(BaseModel):
    model: str = Field(examples=["cifar10"])
    tags: dict[str, str] = Field({}, description="Those of the images that it is about, if any.")
    cause: HoldCause = Field(
        description="Only a person ends a `request`. Demur ends the others when verdicts allow: "
        "`errors` in the audits; changed images whose audits are `unanswered`; a `new_tag` that "
        "calibration did not certify. More may be added."
    )
    by: str
    note: str | None
    at: datetime
    since: datetime = Field(description="When the trouble probably began.")

    @property
    def ends_by_itself(self) -> bool:
        return self.cause != "request"

    def concerns(self, part: str) -> bool:
        """Whether it is about some of that part's images alone, or was asked for all of them."""
        held = part_of(self.tags)
        return part in enclosing(held) or (self.cause == "request" and held in enclosing(part))

    def within(self, part: str) -> "Hold":
        """For those of its images that have the part's tags."""
        return self.model_copy(update={"tags": self.tags | tags_of(part)})

    def what(self) -> str:
        if self.tags or self.cause == "new_tag":
            return f"{self.model} ({describe_part(part_of(self.tags))})"
        return self.model

    def why(self) -> str:
        if self.cause == "request":
            return f"{self.by} asked for it{f': {self.note}' if self.note else '.'}"
        return self.note or ""


class HoldReport(Hold):
    answered_alone: int = Field(description="Answers since then that the ledger remembers.")
    in_review: int = Field(description="Those of them that are cases, and so have an image.")


class Resumed(BaseModel):
    model: str
    tags: dict[str, str]
    by: str
    at: datetime


# What each webhook message about a hold carries.
EVENTS: dict[str, type[BaseModel]] = {"promise.held": Hold, "promise.resumed": Resumed}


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


class CoverageTarget(BaseModel):
    kind: Literal["uncovered"] = Field(
        description="The share of all images whose truth lies outside the set or the interval."
    )
    label: None
    max: float

    def describe(self) -> str:
        return f"the set or interval misses the truth for at most {self.max * 100:g}% of images"


class Basis(BaseModel):
    """What a status rests on. It does not depend on the period that was asked for."""

    count: int
    of: int
    unknown: int = Field(description="Those whose truth is not known, or a group with no audit.")
    low: float = Field(
        description="With `high`, bounds that hold however often one looks, and whatever the "
        "unknown ones turn out to be."
    )
    high: float
    days: int | None = Field(description="Null for all of this policy version's time.")


class Promise(BaseModel):
    target: Target | BudgetTarget | CoverageTarget
    unit: Literal["image", "group"] = Field(description="What the counts here are of.")
    observed: Share = Field(description="In the period that was asked for.")
    open: int = Field(description="Open and disputed cases that may still move `observed`.")
    status: Literal["kept", "broken", "undecided"] = Field(
        description="`kept` if the bounds in `basis` are within the target; `broken` if they are "
        "above it."
    )
    basis: Basis


class Audits(BaseModel):
    error: Share = Field(description="Among accepted images whose audit has a verdict.")
    open: int
    disputed: int = Field(description="Counted by their first verdict until a second one comes.")
    overturned: int = Field(description="A second reviewer sided with the model, and no third.")
    prompted: int = Field(description="Agreed by someone who had seen the model's answer.")
    unusable: int = Field(description="Left out of `error`.")
    deleted: int = Field(description="Deleted without a verdict.")


class LateLabels(BaseModel):
    """Late labels, and audits beyond the usual rate, over this version's whole time."""

    error: Share = Field(description="Among the labelled images, which need not be typical.")
    unlabelled: int
    fair: int = Field(description="How many form a fair sample, and so count towards a status.")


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
    lately_referred: Share = Field(description="Among the latest 200 images watched.")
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


class Readers(BaseModel):
    """How often the two readers of a case disagreed, by the policy's decision on its image."""

    accepted: Share
    referred: Share
    too_often: bool = Field(
        description="More often than the promise allows the model to be wrong: on accepted images, "
        "or on all while the accepted ones are too few to tell."
    )


class Roc(BaseModel):
    """Empty, with no area, until both classes occur."""

    false_positive_rate: list[float]
    sensitivity: list[float]
    auc: float | None


class ScreeningFigures(BaseModel):
    images: int
    sensitivity: Share
    specificity: Share
    ppv: Share = Field(description="How often a positive answer is right.")
    npv: Share = Field(description="How often a negative answer is right.")
    roc: Roc


class ReferralCurve(BaseModel):
    """How the rest fare as the images with the highest deciding score are referred."""

    referred: list[float]
    accuracy: list[float]
    auc: list[float | None]


class ScreeningStats(BaseModel):
    """From the period's latest 5,000 reviewed images of the random sample."""

    positive: str = Field(description="The class that counts as positive.")
    open: int = Field(description="Sampled cases that are still open or disputed.")
    without_referral: ScreeningFigures = Field(description="All images, by the likelier class.")
    with_referral: ScreeningFigures = Field(description="The images that the policy accepted.")
    by_share_referred: ReferralCurve


class ErrorBound(BaseModel):
    """With 95% confidence, at all times, and whatever the images are. Over a policy version."""

    answers: int = Field(description="Those given alone.")
    most_wrong: int
    beyond_promise: int | None = Field(
        description="`most_wrong` less the promised share of `answers`, or 0. Null if the policy "
        "has no limit on all errors."
    )


class GuardStats(Guard):
    concern: Literal["new", "errors", "changed", "trial"] | None = Field(
        description="Why it audits more: few audits so far, errors among the latest, a drift "
        "alarm, or verdicts that are to certify a looser threshold."
    )
    threshold: float | None = Field(description="Set while it is tighter than the stored one.")
    verdicts_needed: int | None = Field(
        description="About how many more would end a hold by Demur, or the `concern`. Null if "
        "there is neither, or if those so far give no hope of that."
    )
    bound: ErrorBound


class ErrorEstimate(BaseModel):
    """From every check of an answer given alone, each weighed by 1 / its chance of a check."""

    rate: float | None
    wrong: int
    checked: int = Field(description="Those that have a verdict.")


class Workload(BaseModel):
    looks: int = Field(description="Referrals and audits, answered or not, once for each reader.")
    verdict_seconds: float | None = Field(
        description="The mean time from claim to verdict for this model, without breaks. Null "
        "until five were timed."
    )
    hours_a_day: float | None = Field(description="Since its first image in the period.")
    costs: Costs | None = Field(
        None, description="Null without prices, or until an audit of its answers has a verdict."
    )
    is_rough: bool = Field(
        False, description="One more of the dearest errors in the audits would undo the saving."
    )


class PolicyStats(BaseModel):
    model: ModelIdentity
    policy: str
    policy_version: str
    tags: dict[str, str]
    served: bool = Field(description="False once this version has been replaced, or resumed.")
    is_default: bool = Field(description="Whether requests that name no policy get this one.")
    resumed_at: datetime | None = Field(
        description="Set if these figures start at a resumption after a hold."
    )
    calibrated: bool = Field(description="False for requests that overrode `samples`.")
    wrong_means: str = Field(examples=["A mask is wrong if its Dice is under 0.8."])
    images: int
    referred: int
    recent_images: int = Field(description="In the last 24 hours, whatever the period.")
    error: ErrorEstimate
    workload: Workload
    audits: Audits
    late_labels: LateLabels | None = Field(None, description="Null if there are none.")
    guard: GuardStats | None = Field(
        description="On the latest figures of a policy version in service that limits errors."
    )
    promises: list[Promise]
    coverage: Promise | None = Field(description="Null unless the policy has sets or intervals.")
    drift: Drift | None = Field(description="Null when calibration left no figures to compare.")
    agreement: list[Agreement]
    readers: Readers | None = Field(None, description="Null unless a case has had two readers.")
    screening: ScreeningStats | None = Field(description="Null unless there are two classes.")


class Period(BaseModel):
    start: datetime
    images: int
    referred: int
    held: int = Field(description="The referred images that came during a hold.")
    error: ErrorEstimate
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
    given_up: int = Field(description="Messages that were never delivered, and are tried no more.")


class Stats(BaseModel):
    as_of: datetime
    since: datetime
    audit_rate: float
    images: int
    referred: int
    mean_wait_seconds: float | None
    reviewer_hours_a_day: float | None = Field(description="For the models with timed verdicts.")
    prices: dict[str, Prices] = Field(description="By model, for those that have any.")
    backlog: Backlog
    webhook: Deliveries = Field(description="Empty for a caller who is limited to tags.")
    holds: list[Hold]
    policies: list[PolicyStats] = Field(description="One a model version, policy version and tags.")
    step_seconds: int
    timeline: list[Period]
