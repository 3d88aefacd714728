"""Cases, claims, verdicts and later labels, as the API sends and takes them.

The client imports this, so it must load no SQL.
"""

from collections import Counter
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from demur.core.assessment import Guard, ModelIdentity, Screening
from demur.core.text import Note, Storable, Tag
from demur.tasks import SMALL_TRUTH_FIELDS, TRUTH_FIELDS, AnyAssessment, GivenTruth, ShownTruth
from demur.tasks.task import Answer, Outcome

State = Literal["open", "disputed", "closed"]
Action = Literal["verdict", "second_opinion", "correction", "undo"]
MOST_SKIPPED = 1_000
MOST_RELABELLED = 1_000
HAVING_TAGS = "NAME:VALUE. Only images that have each of these tags."
ANY_TRUTH = f"one of {', '.join(TRUTH_FIELDS[:-1])} or {TRUTH_FIELDS[-1]}"


class Entry(ShownTruth):
    revision: int
    action: Action
    outcome: Outcome | None = Field(description="Null for an undo.")
    note: str | None
    reviewer: str
    at: datetime
    opinion_seen: bool = Field(description="Whether the reviewer had seen the model's opinion.")
    model: ModelIdentity
    policy: str = Field(examples=["risk-2"])
    policy_version: str = Field(examples=["b81d02c4"])

    @property
    def truth(self) -> Answer:
        """None if it has none, or one that is too large to show."""
        truths = (getattr(self, field) for field in SMALL_TRUTH_FIELDS)
        return next((truth for truth in truths if truth is not None), None)


class Case(BaseModel):
    id: str
    task: str = Field(examples=["classification"])
    state: State = Field(description="`disputed`: it has a verdict, and awaits another reader.")
    revision: int = Field(description="Grows by one with each entry in the history.")
    created_at: datetime
    reference: str | None
    group: str | None
    tags: dict[str, str] = Field({}, examples=[{"site": "north"}])
    file: str | None = Field(examples=["cat.jpg"])
    study_size: int = Field(
        0, description="Present for a study: its images.", exclude_if=lambda size: not size
    )
    has_image: bool = Field(description="False when the case was sent without its image.")
    model: ModelIdentity
    policy: str = Field(examples=["risk-2"])
    policy_version: str = Field(examples=["b81d02c4"])
    audit: bool | None = Field(description="Null for reviewers.")
    assessment: AnyAssessment | None = Field(description="Null for reviewers. It has no extras.")
    verdict: Entry | None = Field(
        description="The one that holds now. A referred image has none until it is closed."
    )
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
        description="The case is in the random share, or has two readers. A verdict given after "
        "seeing the model's answer cannot confirm a promise, so show that answer only on request.",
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
        description="Present for images whose answer is a value, a mask, or no findings.",
        exclude_if=lambda counts: not counts,
    )
    # For pages: the images `accepted` and `reviewed`, each once however many findings it has.
    decided: SkipJsonSchema[dict[str, int]] = Field({}, exclude=True)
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
    tag: list[str] = Field([], description=HAVING_TAGS)
    cursor: str | None = Field(None, description="The `next` of the page before.")
    limit: int = Field(50, ge=1, le=500)


class CaseSearch(Search):
    changed_within: float | None = Field(
        None,
        ge=0,
        allow_inf_nan=False,
        description="Only cases with a verdict given, changed or undone in so many last seconds.",
    )


class _Period(_Request):
    since: datetime | None = Field(None, description="From this moment on. UTC if it has no zone.")
    until: datetime | None = Field(None, description="Before this moment.")


class AnswerSearch(_Period, CaseSearch):
    pass


class EventSearch(_Period):
    action: Storable | None = None
    actor: Storable | None = None
    model: Storable | None = None
    subject: Storable | None = Field(None, description="The id of a case or an answer.")
    cursor: str | None = Field(None, description="The `next` of the page before.")
    limit: int = Field(50, ge=1, le=500)


class RecordedVerdict(BaseModel):
    outcome: Outcome
    truth: dict[str, Answer] = Field(examples=[{"label": "cat"}])
    result: str | None = Field(
        description="What it says of the answer: `right`, `wrong` or `unusable`; or an agreement "
        "that confirms nothing, being `prompted` or `contested`."
    )


class RecordedAnswer(BaseModel):
    """An answer as it was given, and what came of it."""

    id: str = Field(description="That of the reply.")
    created_at: datetime
    task: str = Field(examples=["classification"])
    reference: str | None
    group: str | None
    tags: dict[str, str]
    image_sha256: list[str] = Field(description="Of each file, exactly as it was sent.")
    answer: dict[str, Answer] = Field(examples=[{"label": "cat"}])
    refer: bool
    reasons: list[str] | None = Field(description="Null for an answer of release 1 or 2.")
    model: ModelIdentity
    policy: str = Field(examples=["risk-2"])
    policy_version: str = Field(examples=["b81d02c4"])
    score: float | None = Field(description="The value of the score that decided.")
    threshold: float | None = Field(description="The one in force, which may be the guard's.")
    screening: Screening | None
    guard: Guard | None
    case: str | None
    state: State | None = Field(description="That of its case.")
    audit: bool
    verdict: RecordedVerdict | None = Field(description="Its case's, or a label that came later.")


class AnswerList(BaseModel):
    items: list[RecordedAnswer] = Field(description="Newest first.")
    next: str | None = Field(description="The `cursor` of the next page.")


class LoggedEvent(BaseModel):
    id: str
    at: datetime
    actor: str = Field(examples=["maria"])
    action: str = Field(description="More may be added.", examples=["image.opened"])
    model: str | None
    subject: str | None = Field(description="The id of the one case or answer that it is about.")
    details: dict[str, Any]


class EventList(BaseModel):
    items: list[LoggedEvent] = Field(description="Newest first.")
    next: str | None = Field(description="The `cursor` of the next page.")


class Erasure(BaseModel):
    answers: int
    cases: int = Field(description="Those of the answers that had one.")
    stopped_retraining: bool = Field(description="It was using one of them; start it again.")
    overwritten: bool = Field(
        description="False if the database's files may still hold deleted bytes, which no query "
        "or backup reads. `demur cases compact` removes them."
    )


class ClaimRequest(_Request):
    order: Literal["oldest", "doubtful", "teaching"] = "oldest"
    model: Storable | None = None
    reference: Tag | None = None
    group: Tag | None = None
    tag: list[str] | str = Field([], description=HAVING_TAGS)
    predicted: Storable | None = Field(None, description="Counts as seeing the model's opinion.")
    skip: list[Tag] = Field([], max_length=MOST_SKIPPED, description="Cases to pass over.")
    case: Tag | None = Field(None, description="Take this one, or renew your lease on it.")
    look: bool = Field(False, description="Take no lease, and show `case` even if it is held.")
    include_own: bool = Field(False, description="If no case is free, take one that you hold.")


class Change(_Request):
    revision: int | None = Field(None, description="Refuse if the case is at another revision.")


class Verdict(GivenTruth, Change):
    outcome: Outcome = Field("label", description=f"`label`: {ANY_TRUTH} is given.")
    note: Note | None = None

    @property
    def truth(self) -> Answer:
        """None unless the outcome is 'label'."""
        return next(iter(self._given()), None)

    def _given(self) -> list[Answer]:
        truths = [getattr(self, field) for field in TRUTH_FIELDS]
        return [truth for truth in truths if truth is not None]

    @model_validator(mode="after")
    def _check_truth(self) -> Self:
        expected = 1 if self.outcome == "label" else 0
        if len(self._given()) != expected:
            raise ValueError(f"give {ANY_TRUTH} when the outcome is 'label', and only then")
        return self


class Label(Verdict):
    """The truth about an image that was sent earlier."""

    id: Tag | None = Field(None, description="The `id` of the reply, or that of its case.")
    reference: Tag | None = Field(None, examples=[None])
    model: Storable | None = Field(None, description="Only this model's images.", examples=[None])
    group: Tag | None = Field(None, description="Narrows a `reference`.", examples=[None])
    tag: list[str] | str = Field(
        [], description="NAME:VALUE. Narrows a `reference`.", examples=[[]]
    )

    @model_validator(mode="after")
    def _check_image(self) -> Self:
        if bool(self.id) == bool(self.reference):
            raise ValueError("give either id or reference")
        return self


class RecordedLabel(BaseModel):
    case: str | None = Field(description="The case whose verdict it now is, if the image has one.")
    changed: bool = Field(description="False if the image had this label already.")
    replaced: str | None = Field(
        None,
        description="Present if it had another verdict or label.",
        exclude_if=lambda replaced: replaced is None,
    )


class Refusal(BaseModel):
    where: str = Field(examples=["line 7"])
    detail: str


Fate = Literal["recorded", "replaced", "unchanged", "repeated", "unlabelled", "refused"]


class RowFate(BaseModel):
    where: str = Field(examples=["line 7"])
    image: str = Field(description="The id or the reference that the row gave.")
    fate: Fate
    detail: str = ""


class RecordedLabels(BaseModel):
    recorded: int = Field(description="Those that replaced another too.")
    replaced: int = Field(description="Images that had another verdict or label.")
    unchanged: int = Field(description="Images that had this label already.")
    repeated: int = Field(description="Rows that say the same as an earlier one.")
    unlabelled: int = Field(description="Rows or tasks with no label.")
    refused: list[Refusal]
    rows: list[RowFate] = Field(description="What became of each row, in the file's order.")

    @classmethod
    def of(cls, rows: list[RowFate]) -> Self:
        fates = Counter(row.fate for row in rows)
        return cls(
            recorded=fates["recorded"] + fates["replaced"],
            replaced=fates["replaced"],
            unchanged=fates["unchanged"],
            repeated=fates["repeated"],
            unlabelled=fates["unlabelled"],
            refused=[
                Refusal(where=row.where, detail=row.detail) for row in rows if row.fate == "refused"
            ],
            rows=rows,
        )


class NewClass(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Tag = Field(examples=["fox"])
    cases: list[Tag] = Field(
        [], max_length=MOST_RELABELLED, description="'None of these' cases that are of this class."
    )
