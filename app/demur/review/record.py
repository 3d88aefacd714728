"""Reading the ledger back, answer by answer; and the log, event by event."""

import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, select

from demur.core.assessment import Guard
from demur.core.errors import NotFoundError, OptionError
from demur.core.tags import read_part, tags_of
from demur.monitor.ledger.entries import LedgerEntry, read_entries
from demur.monitor.ledger.streams import Stream, read_streams, streams_within
from demur.monitor.ledger.tables import IS_AUDIT, ON_RECORD, ledger
from demur.review.schemas import (
    AnswerList,
    AnswerSearch,
    EventList,
    EventSearch,
    LoggedEvent,
    RecordedAnswer,
    RecordedVerdict,
)
from demur.review.stored_cases import ID_PATTERN, read_for_review
from demur.review.tables import history
from demur.storage.events import events
from demur.tasks.task import Answer

# A time, and the id that orders rows of the same time.
CURSOR = re.compile(r"([0-9]{1,12}\.[0-9]{1,20})_([0-9a-f]{32})")


def find_answers(connection: Connection, wanted: AnswerSearch) -> AnswerList:
    ids = find_ids(connection, wanted.model_copy(update={"limit": wanted.limit + 1}))
    found = read_entries(connection, ledger.c.id.in_(ids))
    page = sorted(found, key=lambda entry: (entry.at, entry.id), reverse=True)[: wanted.limit]
    streams = read_streams(connection, {entry.stream_id for entry in page})
    return AnswerList(
        items=[describe(entry, streams[entry.stream_id]) for entry in page],
        next=_cursor(page[-1]) if len(found) > len(page) else None,
    )


def find_ids(connection: Connection, wanted: AnswerSearch) -> list[str]:
    """The newest first. The narrowest filter picks the index, and the others are hidden from it."""
    column, part = ledger.c, read_part(wanted.tag)
    query = select(column.at, column.id).where(ON_RECORD, *_in_period(ledger, wanted))
    query = query.order_by(column.at.desc(), column.id.desc()).limit(wanted.limit)
    # An empty value, as a form sends it, is no condition.
    filters = {"reference": wanted.reference, "group_name": wanted.group, "state": wanted.state}
    given = {name: value for name, value in filters.items() if value}
    if wanted.state:
        query = query.where(column.case_id.is_not(None))
    if wanted.audit is not None:
        is_audit = column.case_id.is_not(None) & ~column.referred & ~column.held
        uses_its_index = wanted.audit and not given
        query = query.where(IS_AUDIT if uses_its_index else is_audit == wanted.audit)
    is_narrowed = bool(given or wanted.audit)
    if wanted.changed_within is not None:
        is_recent = history.c.at >= time.time() - wanted.changed_within
        query = query.where(column.case_id.in_(select(history.c.case_id).where(is_recent)))
        is_narrowed = True
    for place, (name, value) in enumerate(given.items()):
        query = query.where((column[name] + "" if place else column[name]) == value)
    queries = [query]
    if wanted.model or part:
        streams = streams_within(part)
        streams = streams.filter_by(model=wanted.model) if wanted.model else streams
        if is_narrowed:
            queries = [query.where((column.stream_id + "").in_(streams))]
        else:
            queries = [query.filter_by(stream_id=each) for each in connection.scalars(streams)]
    rows = [tuple(row) for each in queries for row in connection.execute(each)]
    return [entry_id for _, entry_id in sorted(rows, reverse=True)[: wanted.limit]]


def get_answer(connection: Connection, answer_id: str, part: str = "") -> RecordedAnswer:
    """By the id of its reply or of its case. Unlike in a list, a mask is given whole."""
    column, row = ledger.c, None
    if re.fullmatch(ID_PATTERN, answer_id):
        query = select(ledger).where((column.id == answer_id) | (column.case_id == answer_id))
        query = query.where(ON_RECORD, (column.stream_id + "").in_(streams_within(part)))
        row = connection.execute(query).first()
    if row is None:
        raise NotFoundError(
            "There is no such answer. It may have been erased, and an accepted one is kept for "
            "DEMUR_LABEL_DAYS days.",
            code="unknown_answer",
        )
    entry = LedgerEntry(*row)
    stream = read_streams(connection, [entry.stream_id])[entry.stream_id]
    task, described = stream.open_task(), describe(entry, stream)
    whole = (
        task.answer_of(read_for_review(connection, entry.case_id))
        if entry.case_id
        else entry.answer
    )
    return described.model_copy(update={"answer": described.answer | {task.truth_field: whole}})


def describe(entry: LedgerEntry, stream: Stream) -> RecordedAnswer:
    def shown(stored: Answer) -> dict[str, Answer]:
        return stream.open_task().show_truth(stored)

    reasons = None
    if entry.reasons is not None:
        reasons = ["held"] * entry.held + [each for each in entry.reasons.split(",") if each]
    verdict = None
    if entry.outcome is not None:
        verdict = RecordedVerdict(
            outcome=entry.outcome, truth=shown(entry.truth), result=entry.result
        )
    return RecordedAnswer(
        id=entry.id,
        created_at=entry.at,
        task=stream.task,
        reference=entry.reference,
        group=entry.group_name,
        tags=tags_of(stream.part),
        image_sha256=entry.image_hashes.split(",") if entry.image_hashes else [],
        answer=shown(entry.said),
        refer=not entry.went_out_alone,
        reasons=reasons,
        model=stream.model,
        policy=stream.policy,
        policy_version=stream.policy_version,
        score=entry.score,
        threshold=entry.threshold,
        screening=stream.screening,
        guard=Guard(state=entry.guard, audit_rate=entry.audit_rate) if entry.guard else None,
        case=entry.case_id,
        state=entry.state if entry.case_id else None,
        audit=entry.went_out_alone and entry.case_id is not None,
        verdict=verdict,
    )


def find_events(connection: Connection, wanted: EventSearch) -> EventList:
    query = select(events).where(*_in_period(events, wanted))
    filters = wanted.model_dump(include={"action", "actor", "model", "subject"})
    query = query.filter_by(**{name: value for name, value in filters.items() if value})
    query = query.order_by(events.c.at.desc(), events.c.id.desc()).limit(wanted.limit + 1)
    rows: Sequence[Any] = connection.execute(query).all()
    page = rows[: wanted.limit]
    return EventList(
        items=[LoggedEvent.model_validate(row, from_attributes=True) for row in page],
        next=_cursor(page[-1]) if len(rows) > len(page) else None,
    )


def _cursor(last: Any) -> str:
    return f"{float(last.at)!r}_{last.id}"


def _in_period(table: Table, wanted: AnswerSearch | EventSearch) -> list[ColumnElement[bool]]:
    conditions = []
    if wanted.since:
        conditions.append(table.c.at >= _seconds(wanted.since))
    if wanted.until:
        conditions.append(table.c.at < _seconds(wanted.until))
    if wanted.cursor:
        cursor = CURSOR.fullmatch(wanted.cursor)
        if cursor is None:
            raise OptionError("The cursor is not the `next` of a page.", code="invalid_cursor")
        at, last_id = float(cursor[1]), cursor[2]
        conditions += [table.c.at <= at, (table.c.at < at) | (table.c.id + "" < last_id)]
    return conditions


def _seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
