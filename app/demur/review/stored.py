"""A case and its history as the database holds them, and what a history adds up to."""

import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sqlalchemy import Connection, select

from demur.errors import NotFoundError
from demur.review import schema

State = Literal["open", "disputed", "closed"]
Outcome = Literal["label", "none_of_these", "unusable"]
Action = Literal["verdict", "second_opinion", "correction", "undo"]
ID_PATTERN = "^[0-9a-f]{32}$"


def new_id() -> str:
    """Sorts by time, so that the primary key is also the queue's order and a list's cursor."""
    return f"{time.time_ns():016x}{secrets.token_hex(8)}"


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
    # Empty when the model gave no usable numbers.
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

    @property
    def sampled(self) -> bool:
        """The audits, and the referrals that would have been audits, are a sample of all images."""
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


def standing(history: Sequence[StoredEntry]) -> list[StoredEntry]:
    """The verdicts that were not undone. The last one holds."""
    verdicts: list[StoredEntry] = []
    for entry in history:
        if entry.action == "undo":
            verdicts.pop()
        else:
            verdicts.append(entry)
    return verdicts


def after(case: StoredCase, history: Sequence[StoredEntry]) -> StoredCase:
    """The case as its whole history leaves it, held by nobody."""
    case = replace(case, revision=len(history), held_by=None, held_until=0, overturned=False)
    verdicts = standing(history)
    if not verdicts:
        return replace(
            case, state="open", outcome=None, label=None, decided_at=None, first_reviewer=""
        )
    first_reviewer, last = verdicts[0].reviewer, verdicts[-1]
    own = [verdict for verdict in verdicts if verdict.reviewer == first_reviewer]
    first_disagrees = case.audit and own[-1].label != case.predicted
    return replace(
        case,
        state="disputed" if first_disagrees and len(own) == len(verdicts) else "closed",
        outcome=last.outcome,
        label=last.label,
        decided_at=history[-1].at,
        first_reviewer=first_reviewer,
        overturned=first_disagrees and last.label == case.predicted,
    )


def read_case(connection: Connection, case_id: str, *, lock: bool = False) -> StoredCase:
    query = select(schema.cases).where(schema.cases.c.id == case_id)
    if re.fullmatch(ID_PATTERN, case_id):
        row = connection.execute(query.with_for_update() if lock else query).first()
        if row is not None:
            return StoredCase(*row)
    raise NotFoundError("There is no such case; it may have been deleted.", code="unknown_case")


def read_history(connection: Connection, case_ids: Sequence[str]) -> dict[str, list[StoredEntry]]:
    history = schema.history
    histories: dict[str, list[StoredEntry]] = {case_id: [] for case_id in case_ids}
    query = select(history).where(history.c.case_id.in_(case_ids))
    for row in connection.execute(query.order_by(history.c.case_id, history.c.revision)):
        histories[row.case_id].append(StoredEntry(*row))
    return histories
