"""Verdicts, corrections and undos. Each appends to the history, and nothing rewrites it."""

import time
from dataclasses import replace

from sqlalchemy import Connection, insert, select, update

from demur.errors import ConflictError, ForbiddenError
from demur.monitor.streams import read_stream
from demur.review import tables
from demur.review.case_state import (
    StoredCase,
    StoredEntry,
    read_case,
    read_history,
    replay,
    standing,
)
from demur.review.cases import describe
from demur.review.claims import refuse_if_held, release
from demur.review.counts import CountChanges
from demur.schemas.cases import Action, Change, Verdict
from demur.tasks.task import Task
from demur.webhooks.outbox import Outbox


def give(
    connection: Connection, outbox: Outbox, case_id: str, verdict: Verdict, reviewer: str
) -> StoredCase:
    case = read_case(connection, case_id, lock=True)
    history = read_history(connection, [case_id])[case_id]
    task = read_stream(connection, case.stream_id).open_task()
    task.check_verdict(verdict)
    said = (verdict.outcome, verdict.label, verdict.note or None, reviewer)
    if history and said == ((last := history[-1]).outcome, last.label, last.note, last.reviewer):
        # A retry, whose first reply was lost.
        release(connection, case_id, reviewer)
        return case
    refuse_if_held(case, reviewer)
    _check_revision(case, verdict, history)
    action: Action = "verdict" if case.state == "open" else "correction"
    if case.state == "disputed" and reviewer != case.first_reviewer:
        action = "second_opinion"
    seen = _has_seen_opinion(connection, case_id, reviewer)
    entry = StoredEntry(case_id, case.revision + 1, action, *said, time.time(), seen)
    return _append(connection, outbox, case, replay(case, [*history, entry], task), entry, task)


def undo(
    connection: Connection,
    outbox: Outbox,
    case_id: str,
    change: Change,
    reviewer: str,
    *,
    lease_seconds: float,
    is_admin: bool,
) -> StoredCase:
    """Take back the verdict that holds. The case stays with whoever undid it."""
    case = read_case(connection, case_id, lock=True)
    history = read_history(connection, [case_id])[case_id]
    _check_revision(case, change, history)
    verdicts = standing(history)
    if not verdicts:
        raise ConflictError("This case has no verdict to undo.", code="nothing_to_undo")
    if verdicts[-1].reviewer != reviewer and not is_admin:
        raise ForbiddenError("Only its author or an admin can undo a verdict.")
    now, seen = time.time(), _has_seen_opinion(connection, case_id, reviewer)
    entry = StoredEntry(case_id, case.revision + 1, "undo", None, None, None, reviewer, now, seen)
    task = read_stream(connection, case.stream_id).open_task()
    undone = replay(case, [*history, entry], task)
    held = replace(undone, held_by=reviewer, held_until=now + lease_seconds)
    return _append(connection, outbox, case, held, entry, task)


def _append(
    connection: Connection,
    outbox: Outbox,
    before: StoredCase,
    after: StoredCase,
    entry: StoredEntry,
    task: Task,
) -> StoredCase:
    changed = {name: value for name, value in vars(after).items() if value != vars(before)[name]}
    connection.execute(insert(tables.history), vars(entry))
    connection.execute(update(tables.cases).where(tables.cases.c.id == after.id), changed)
    if outbox.enabled:
        kind = "case.reopened" if after.state == "open" else "case.decided"
        outbox.add(connection, kind, describe(connection, [after])[0], after.id)
    changes = CountChanges()
    changes.changed(before, after, entry.at, task)
    changes.write(connection)
    return after


def _check_revision(case: StoredCase, change: Change, history: list[StoredEntry]) -> None:
    if change.revision not in (None, case.revision):
        by = f", by {history[-1].reviewer}" if history else ""
        raise ConflictError(
            f"This case has changed: it is at revision {case.revision}{by}.", code="stale_revision"
        )


def _has_seen_opinion(connection: Connection, case_id: str, reviewer: str) -> bool:
    seen = tables.opinions_seen
    query = select(seen).where(seen.c.case_id == case_id, seen.c.reviewer == reviewer)
    return connection.execute(query).first() is not None
