"""Cases as the database holds them: history, attachments, and the count of those that wait."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, Table, func, select

from demur.core.errors import NotFoundError
from demur.core.labels import MARK
from demur.monitor.ledger.entries import Result
from demur.monitor.ledger.streams import streams_within
from demur.monitor.ledger.tables import streams
from demur.monitor.schemas import Backlog
from demur.review import tables
from demur.review.schemas import Action, State
from demur.review.tables import PENDING, attachments, backlog, cases, originals
from demur.storage.database import add_amounts, insert_into
from demur.tasks import REPLIES, AnyAssessment
from demur.tasks.task import Answer, Outcome, Task

ID_PATTERN = "^[0-9a-f]{32}$"
# Attachments are the large parts of a case, which no list of cases reads. This one is the
# assessment with the extras that a reviewer needs. The others are large truths, such as masks.
FOR_REVIEW = "for review"


class Finding(NamedTuple):
    """What a verdict says, in a form that is small and can be compared. An undo says nothing."""

    outcome: Outcome | None = None
    # A class, a number, or the SHA-256 that names a mask among the case's attachments.
    truth: Answer = None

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
    # Whether its answer went out without waiting for a person.
    audit: bool
    lottery: float
    doubt: float
    # The key of the model's classes. Empty if its task has none, or it gave no usable numbers.
    predicted: str
    reference: str | None
    group_name: str | None
    file_name: str | None
    state: State = "open"
    revision: int = 0
    outcome: Outcome | None = None
    decided_at: float | None = None
    first_reviewer: str = ""
    held_by: str | None = None
    held_until: float = 0
    # How much a verdict would teach, from 0 to 1. None if the case is kept apart for certifying.
    worth: float | None = None
    truth: Answer = None
    # How many people must answer it. That is settled when the first one does.
    readers: int = 1
    # Set only while it awaits a third.
    second_reviewer: str | None = None
    # How many images its stored file holds, if it is a study.
    study_size: int = 0
    # When its latest lease began. Renewing one does not move this.
    held_since: float = 0

    @property
    def shows_verdict(self) -> bool:
        """A caller acts on a verdict, so waits for all readers; but an audit's answer is out."""
        return self.state == "closed" or (self.state == "disputed" and self.audit)

    def was_read_by(self, reviewer: str) -> bool:
        return reviewer in (self.first_reviewer, self.second_reviewer)

    def held_by_another(self, reviewer: str) -> bool:
        return self.held_by != reviewer and self.held_until > time.time()


@dataclass(frozen=True)
class StoredEntry:
    case_id: str
    revision: int
    action: Action
    outcome: Outcome | None
    note: str | None
    reviewer: str
    at: float
    opinion_seen: bool
    agrees: bool = False
    truth: Answer = None
    # Whether the truth was in the reply's prediction set or interval, if it had one.
    covered: bool | None = None
    # Truth that came later needs no second opinion, and no reviewer overrules it.
    final: bool = False
    # In a case with two readers: whether it agrees with the first, if it is by someone else.
    confirms: bool | None = None


def standing(history: Sequence[StoredEntry]) -> list[StoredEntry]:
    """The verdicts that were not undone. The last one holds."""
    verdicts: list[StoredEntry] = []
    for entry in history:
        if entry.action == "undo":
            verdicts.pop()
        else:
            verdicts.append(entry)
    return verdicts


def readings(history: Sequence[StoredEntry]) -> list[StoredEntry]:
    """Each reviewer's latest standing verdict, in the order in which they first answered."""
    return list({verdict.reviewer: verdict for verdict in standing(history)}.values())


def readers_agree(history: Sequence[StoredEntry]) -> bool | None:
    """Whether the two readers of a case did. None unless it has had two."""
    given = readings(history)
    return given[1].confirms if len(given) > 1 else None


def _awaits_another(case: StoredCase, given: Sequence[StoredEntry]) -> bool:
    """When two opinions differ, a third decides. With one reader, the model has the first."""
    if len(given) > case.readers or any(reading.final for reading in given):
        return False
    if len(given) < case.readers:
        return True
    if case.readers == 1:
        return case.audit and not given[0].agrees
    return not given[1].confirms


def replay(case: StoredCase, history: Sequence[StoredEntry]) -> StoredCase:
    """The case with its state worked out from its whole history, and with no lease."""
    case = replace(case, revision=len(history), held_by=None, held_until=0, second_reviewer=None)
    verdicts, given = standing(history), readings(history)
    if not verdicts:
        return replace(
            case, state="open", outcome=None, truth=None, decided_at=None, first_reviewer=""
        )
    waits = _awaits_another(case, given)
    return replace(
        case,
        state="disputed" if waits else "closed",
        outcome=verdicts[-1].outcome,
        truth=verdicts[-1].truth,
        decided_at=history[-1].at,
        first_reviewer=given[0].reviewer,
        second_reviewer=given[1].reviewer if waits and len(given) > 1 else None,
    )


def result_of(case: StoredCase, verdicts: Sequence[StoredEntry]) -> Result | None:
    """What the standing verdicts say of the model's answer."""
    if not verdicts:
        return None
    last = verdicts[-1]
    if not last.agrees:
        return "unusable" if last.outcome == "unusable" else "wrong"
    if last.final:
        return "right"
    # With one reader, only a verdict against the model gets a second look. If one reviewer's word
    # were enough to undo another's, errors that reviewers do not always see would be undercounted.
    latest = readings(verdicts)
    against = sum(not each.agrees and each.outcome != "unusable" for each in latest)
    if case.audit and against >= sum(each.agrees for each in latest):
        return "contested"
    return "prompted" if last.opinion_seen else "right"


def read_by(reviewer: str) -> ColumnElement[bool]:
    """The condition that a case which still waits has a verdict of this reviewer."""
    is_second = cases.c.second_reviewer.is_not_distinct_from(reviewer)
    return (cases.c.first_reviewer == reviewer) | is_second


def within(part: str, table: Table = cases) -> list[ColumnElement[bool]]:
    """The condition that a case has all of that part's tags, if there are any."""
    return [table.c.stream_id.in_(streams_within(part))] if part else []


def read_case(
    connection: Connection, case_id: str, *conditions: ColumnElement[bool], lock: bool = False
) -> StoredCase:
    query = select(tables.cases).where(tables.cases.c.id == case_id, *conditions)
    if re.fullmatch(ID_PATTERN, case_id):
        row = connection.execute(query.with_for_update() if lock else query).first()
        if row is not None:
            return StoredCase(*row)
    raise NotFoundError("There is no such case; it may have been deleted.", code="unknown_case")


def require_within(connection: Connection, case_id: str, part: str) -> None:
    """A case that lacks the part's tags is refused just as one that does not exist."""
    read_case(connection, case_id, *within(part))


def with_class(key: ColumnElement[str], label: str | None) -> list[ColumnElement[bool]]:
    """The condition that a key has that class, if one is given."""
    if not label:
        return []
    # SQLite's LIKE would ignore case.
    return [(key == label) | (func.replace(key, MARK + label + MARK, "") != key)]


def first_of_each_stream(
    query: Select[*tuple[Any, ...]],
    order: Sequence[ColumnElement[Any]],
    part: str,
    model: str | None,
    predicted: str | None = None,
) -> Select[str]:
    """The ids of the cases that `query` would give first, one for each stream of the part.

    Each comes from the start of an index, however many cases other streams have. `model` and
    `predicted` are what the query asks for, so that no stream is searched in vain.
    """
    wanted = [backlog.c.model == model] if model else []
    wanted += with_class(backlog.c.predicted, predicted)
    is_waiting = select(backlog.c.stream_id).where(*wanted, backlog.c.amount > 0)
    # Given `stream_id = ...`, PostgreSQL would walk the index of all streams.
    in_stream = cases.c.stream_id.between(streams.c.id, streams.c.id)
    first = query.with_only_columns(cases.c.id).where(in_stream).correlate(streams)
    first = first.order_by(cases.c.stream_id, *order).limit(1)
    ours = streams_within(part).where(streams.c.id.in_(is_waiting))
    return ours.with_only_columns(first.scalar_subquery()).select_from(streams)


def read_history(connection: Connection, case_ids: Sequence[str]) -> dict[str, list[StoredEntry]]:
    history = tables.history
    histories: dict[str, list[StoredEntry]] = {case_id: [] for case_id in case_ids}
    query = select(history).where(history.c.case_id.in_(case_ids))
    for row in connection.execute(query.order_by(history.c.case_id, history.c.revision)):
        histories[row.case_id].append(StoredEntry(*row))
    return histories


def attach(connection: Connection, case_id: str, name: str, content: str) -> None:
    statement = insert_into(connection.dialect.name, attachments).on_conflict_do_nothing()
    connection.execute(statement, {"case_id": case_id, "name": name, "content": content})


def read_attachment(connection: Connection, case_id: str, name: str) -> str | None:
    query = select(attachments.c.content).filter_by(case_id=case_id, name=name)
    content: str | None = connection.scalar(query)
    return content


def read_for_review(connection: Connection, case_id: str) -> AnyAssessment:
    """The model's assessment, with its answer and its doubt in full."""
    plain = select(originals.c.assessment).filter_by(case_id=case_id)
    whole = read_attachment(connection, case_id, FOR_REVIEW)
    return REPLIES.validate_json(whole or connection.execute(plain).scalar_one())


def read_truth(connection: Connection, case_id: str, task: Task, stored: Answer) -> Answer:
    """What a verdict on the case says, as `Task.is_wrong` takes it."""
    return task.join_truth(stored, partial(read_attachment, connection, case_id))


def recount_backlog(
    connection: Connection, before: Iterable[StoredCase], after: Iterable[StoredCase]
) -> None:
    """Call this last in a transaction that changed cases, so that replicas cannot deadlock."""
    amounts: Counter[tuple[str, ...]] = Counter()
    for sign, some in ((-1, before), (1, after)):
        for case in some:
            if case.state != "closed":
                amounts[case.stream_id, case.model, case.predicted, case.first_reviewer] += sign
    add_amounts(connection, backlog, amounts)


def read_backlog(connection: Connection, model: str | None, part: str = "") -> Backlog:
    """Count the cases that await a person."""
    query = select(backlog.c.first_reviewer, func.sum(backlog.c.amount))
    query = query.where(*within(part, backlog))
    oldest = select(cases.c.created_at).where(PENDING)
    if model:
        query, oldest = query.filter_by(model=model), oldest.filter_by(model=model)
    if part:
        firsts = first_of_each_stream(oldest, [cases.c.id], part, model=model)
        oldest = select(cases.c.created_at).where(cases.c.id.in_(firsts))
    rows = connection.execute(query.group_by("first_reviewer"))
    by_reviewer = {reviewer: int(amount) for reviewer, amount in rows}
    waits = any(by_reviewer.values())
    unanswered = by_reviewer.pop("", 0)
    created = connection.scalar(oldest.order_by(cases.c.id).limit(1)) if waits else None
    return Backlog(
        open=unanswered,
        disputed=sum(by_reviewer.values()),
        oldest_seconds=None if created is None else max(0, time.time() - created),
    )
