"""Cases, claims and verdicts, as the API sends and takes them."""

from datetime import datetime
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from demur.core.schemas.assessment import ModelIdentity
from demur.core.schemas.replies import AnyAssessment
from demur.core.schemas.text import Note, Storable, Tag

State = Literal["open", "disputed", "closed"]
Outcome = Literal["label", "none_of_these", "unusable"]
Action = Literal["verdict", "second_opinion", "correction", "undo"]
# The field of a verdict that holds the truth. Each task takes one of them.
TruthField = Literal["label", "value", "mask"]
# Of one image, as `Task.is_wrong` takes it: a class, a number or a mask. A truth has the same form.
Answer = str | float | None
MOST_SKIPPED = 1_000


class Entry(BaseModel):
    revision: int
    action: Action
    outcome: Outcome | None = Field(description="Null for an undo.")
    label: str | None = Field(examples=["cat"])
    value: float | None = Field(
        None, description="Present for regression.", exclude_if=lambda value: value is None
    )
    mask_sha256: str | None = Field(
        None,
        description="Present for segmentation. It is that of the file at `/v1/cases/{id}/mask`.",
        exclude_if=lambda digest: digest is None,
    )
    note: str | None
    reviewer: str
    at: datetime
    opinion_seen: bool = Field(description="Whether the reviewer had seen the model's opinion.")
    model: ModelIdentity
    policy: str = Field(examples=["risk-2"])
    policy_version: str = Field(examples=["b81d02c4"])


class Case(BaseModel):
    id: str
    task: str = Field(examples=["classification"])
    state: State = Field(description="`disputed`: an audit's verdict awaits a second opinion.")
    revision: int = Field(description="Grows by one with each entry in the history.")
    created_at: datetime
    reference: str | None
    group: str | None
    file: str | None = Field(examples=["cat.jpg"])
    has_image: bool = Field(description="False when the case was sent without its image.")
    model: ModelIdentity
    policy: str = Field(examples=["risk-2"])
    policy_version: str = Field(examples=["b81d02c4"])
    audit: bool | None = Field(description="Null for reviewers.")
    assessment: AnyAssessment | None = Field(description="Null for reviewers. It has no extras.")
    verdict: Entry | None = Field(description="The one that holds now.")
    history: list[Entry]


class CaseList(BaseModel):
    items: list[Case] = Field(description="Newest first.")
    next: str | None = Field(description="The `cursor` of the next page.")


class DeletedCase(BaseModel):
    id: str
    revision: int


class Claim(BaseModel):
    case: Case | None = Field(description="Null when nothing is free.")
    classes: tuple[str, ...]
    lease_seconds: float
    blind: bool = Field(
        False,
        description="The case is in the random share. A verdict given after seeing the model's "
        "answer cannot confirm a promise, so show that answer only on request.",
    )
    left: int = Field(description="Cases that match and await you, held or not.")
    locked: str | None = Field(description="With `look`: why you may not answer it now.")


class Group(BaseModel):
    name: str
    images: int
    counts: dict[str, int] = Field(description="Final classes: `accepted` plus `reviewed`.")
    accepted: dict[str, int] = Field(description="Decided by the model alone.")
    reviewed: dict[str, int] = Field(description="Decided by a person.")
    without_class: dict[Literal["accepted", "reviewed"], int] = Field(
        {},
        description="Present for images whose answer is a value or a mask.",
        exclude_if=lambda counts: not counts,
    )
    none_of_these: int
    unusable: int
    open: int = Field(description="Referred, and in no class yet.")
    open_audits: int = Field(description="Unanswered or disputed, and counted as accepted.")
    deleted: int = Field(description="Referred, and deleted before a verdict.")


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Search(_Request):
    state: State | None = None
    audit: bool | None = None
    model: Storable | None = None
    reference: Tag | None = None
    group: Tag | None = None
    cursor: str | None = Field(None, description="The `next` of the page before.")
    limit: int = Field(50, ge=1, le=500)


class ClaimRequest(_Request):
    order: Literal["oldest", "doubtful", "teaching"] = "oldest"
    model: Storable | None = None
    reference: Tag | None = None
    group: Tag | None = None
    predicted: Storable | None = Field(None, description="Counts as seeing the model's opinion.")
    skip: list[Tag] = Field([], max_length=MOST_SKIPPED, description="Cases to pass over.")
    case: Tag | None = Field(None, description="Take this one, or renew your lease on it.")
    look: bool = Field(False, description="Take no lease, and show `case` even if it is held.")
    include_own: bool = Field(False, description="If no case is free, take one that you hold.")


class Change(_Request):
    revision: int | None = Field(None, description="Refuse if the case is at another revision.")


class Verdict(Change):
    outcome: Outcome = Field("label", description="`label`: a label, a value or a mask is given.")
    label: Storable | None = Field(None, description="For classification.", examples=["cat"])
    value: float | None = Field(
        None, strict=True, allow_inf_nan=False, description="For regression.", examples=[None]
    )
    mask: str | None = Field(
        None,
        description="For segmentation: a base64 PNG of class numbers, of the upright image's size.",
        examples=[None],
    )
    note: Note | None = None

    @property
    def truth(self) -> Answer:
        """None unless the outcome is 'label'."""
        return next(iter(self._given()), None)

    def _given(self) -> list[str | float]:
        return [each for each in (self.label, self.value, self.mask) if each is not None]

    @model_validator(mode="after")
    def _check_truth(self) -> Self:
        if len(self._given()) != (self.outcome == "label"):
            raise ValueError(
                "give a label, a value or a mask when the outcome is 'label', and only then"
            )
        return self
