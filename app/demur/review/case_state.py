"""A case and its history as the database holds them, and the state that follows from a history."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from demur.errors import NotFoundError
from demur.review import tables
from demur.schemas.cases import Action, Outcome, State

ID_PATTERN = "^[0-9a-f]{32}$"


class Finding(NamedTuple):
    """What a verdict says, in a form that is small and can be compared. An undo says nothing."""

    outcome: Outcome | None = None
    label: str | None = None
    value: float | None = None
    mask_sha256: str | None = None

    @classmethod
    def of(cls, stored: Any) -> "Finding":
        """From anything that has these fields, such as a case, an entry or a row."""
        return cls(*(getattr(stored, name) for name in cls._fields))


@dataclass(frozen=True)
class StoredCase:
    id: str
    stream_id: str
    model: str
    created_at: float
    audit: bool
    # Every image draws a number from 0 to 1. An accepted one is audited if it is below the rate.
    lottery: float
    audit_rate: float
    doubt: float
    # The model's class. Empty if its task has none, or it gave no usable numbers.
    predicted: str
    reference: str | None
    group_name: str | None
    file_name: str | None
    state: State = "open"
    revision: int = 0
    outcome: Outcome | None = None
    label: str | None = None
    decided_at: float | None = None
    first_reviewer: str = ""
    # The first reviewer disagreed with the model, and a later one agreed with it.
    overturned: bool = False
    held_by: str | None = None
    held_until: float = 0
    # How much a verdict would teach, from 0 to 1. None if the case is kept apart for certifying.
    worth: float | None = None
    value: float | None = None
    mask_sha256: str | None = None
    # Whether the verdict that holds confirms the model's answer.
    agrees: bool = False

    @property
    def sampled(self) -> bool:
        """True for an audit, and for a referral that would have been audited if accepted."""
        return self.lottery < self.audit_rate

    def held_by_another(self, reviewer: str) -> bool:
        return self.held_by != reviewer and self.held_until > time.time()


@dataclass(frozen=True)
class StoredEntry:
    case_id: str
    revision: int
    action: Action
    outcome: Outcome | None
    label: str | None
    note: str | None
    reviewer: str
    at: float
    opinion_seen: bool
    value: float | None = None
    mask_sha256: str | None = None
    agrees: bool = False


def standing(history: Sequence[StoredEntry]) -> list[StoredEntry]:
    """The verdicts that were not undone. The last one holds."""
    verdicts: list[StoredEntry] = []
    for entry in history:
        if entry.action == "undo":
            verdicts.pop()
        else:
            verdicts.append(entry)
    return verdicts


def replay(case: StoredCase, history: Sequence[StoredEntry]) -> StoredCase:
    """The case with its state worked out from its whole history, and with no lease."""
    case = replace(case, revision=len(history), held_by=None, held_until=0, overturned=False)
    verdicts = standing(history)
    if not verdicts:
        case = replace(case, **Finding()._asdict(), agrees=False)
        return replace(case, state="open", decided_at=None, first_reviewer="")
    first_reviewer, last = verdicts[0].reviewer, verdicts[-1]
    own = [verdict for verdict in verdicts if verdict.reviewer == first_reviewer]
    first_disagrees = case.audit and not own[-1].agrees
    return replace(
        case,
        state="disputed" if first_disagrees and len(own) == len(verdicts) else "closed",
        **Finding.of(last)._asdict(),
        agrees=last.agrees,
        decided_at=history[-1].at,
        first_reviewer=first_reviewer,
        overturned=first_disagrees and last.agrees,
    )


def read_case(connection: Connection, case_id: str, *, lock: bool = False) -> StoredCase:
    query = select(tables.cases).where(tables.cases.c.id == case_id)
    if re.fullmatch(ID_PATTERN, case_id):
        row = connection.execute(query.with_for_update() if lock else query).first()
        if row is not None:
            return StoredCase(*row)
    raise NotFoundError("There is no such case; it may have been deleted.", code="unknown_case")


def read_history(connection: Connection, case_ids: Sequence[str]) -> dict[str, list[StoredEntry]]:
    history = tables.history
    histories: dict[str, list[StoredEntry]] = {case_id: [] for case_id in case_ids}
    query = select(history).where(history.c.case_id.in_(case_ids))
    for row in connection.execute(query.order_by(history.c.case_id, history.c.revision)):
        histories[row.case_id].append(StoredEntry(*row))
    return histories
