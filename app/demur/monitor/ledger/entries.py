"""One answer, as the ledger holds it."""

from dataclasses import dataclass
from typing import Literal

from sqlalchemy import ColumnElement, Connection, TextClause, select

from demur.core.assessment import GuardName
from demur.monitor.ledger.tables import ledger
from demur.tasks.task import Answer, Outcome

# `unseen` and `labelled` are for an image with no case, before and after its truth came.
# `deleted` is for a case that was deleted without a verdict.
EntryState = Literal["unseen", "labelled", "open", "disputed", "closed", "deleted"]
# What the truth says of the model's answer. Two kinds of agreement confirm nothing: `prompted`,
# from someone who had seen the answer, and `contested`, with as many people against it as for it.
Result = Literal["right", "wrong", "unusable", "prompted", "contested"]
AGREEING: tuple[Result, ...] = ("right", "prompted", "contested")


@dataclass(frozen=True)
class LedgerEntry:
    # That of the reply.
    id: str
    stream_id: str
    model: str
    at: float
    # What the policy decided. A held image goes to a person in any case.
    referred: bool
    held: bool
    # Every image draws a number from 0 to 1. Below `audit_rate` a person sees it, whatever the
    # policy decided. Below `sample_rate` it is also in the random sample that promises rest on.
    lottery: float
    audit_rate: float
    sample_rate: float
    # Whether it is set aside to certify later versions, and so never trains one.
    kept_apart: bool
    # The policy's deciding score; and for a model with two classes, the second one's probability.
    score: float | None
    probability: float | None
    # The key of the model's classes. Empty if its task has none, or it gave no usable numbers.
    predicted: str
    # A deleted case leaves an entry with a new id, and with only a group, until that is gone too.
    reference: str | None = None
    group_name: str | None = None
    case_id: str | None = None
    state: EntryState = "unseen"
    outcome: Outcome | None = None
    truth: Answer = None
    result: Result | None = None
    # Whether the truth was in the prediction set or the interval, if the reply had one.
    covered: bool | None = None
    # These three are None for an answer from before revision 0003. The policy's own reasons to
    # refer, joined by commas; the guard's state; and the threshold that was in force.
    reasons: str | None = None
    guard: GuardName | None = None
    threshold: float | None = None
    # The model's answer in the form of a stored truth, in which a mask is its SHA-256.
    said: Answer = None
    # The SHA-256 of each file that was sent, joined by commas.
    image_hashes: str | None = None
    # The key of the stored reply that holds this answer, so that erasing can find it.
    receipt: str | None = None
    # Kept only for an image with no case, to judge a label that comes later.
    answer: Answer = None

    @property
    def sampled(self) -> bool:
        return self.lottery < self.sample_rate

    @property
    def checked(self) -> bool:
        """Whether the lottery sends it to a person, whatever was decided."""
        return self.lottery < self.audit_rate

    @property
    def is_under_promise(self) -> bool:
        """A hold leaves no promise to test. An image that a tighter threshold refers has one."""
        return self.guard != "held"

    @property
    def went_out_alone(self) -> bool:
        return not (self.referred or self.held)

    @property
    def is_waiting(self) -> bool:
        return self.state in ("open", "disputed")


def entry_of_case(connection: Connection, case_id: str) -> LedgerEntry:
    return LedgerEntry(*connection.execute(select(ledger).filter_by(case_id=case_id)).one())


def read_entries(
    connection: Connection, *conditions: ColumnElement[bool] | TextClause, lock: bool = False
) -> list[LedgerEntry]:
    """Without their `answer`, which may be large."""
    query = select(*(column for column in ledger.c if column.name != "answer")).where(*conditions)
    if lock:
        query = query.order_by(ledger.c.id).with_for_update()
    return [LedgerEntry(**row) for row in connection.execute(query).mappings()]
