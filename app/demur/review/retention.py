"""Removing what is no longer needed. An open or disputed case is never removed."""

import time

from sqlalchemy import Connection, delete, exists, func, select, update

from demur.access.tables import sessions
from demur.monitor.tables import answers, stream_groups, streams
from demur.monitor.tallies import DAY
from demur.review import tables
from demur.review.case_state import StoredCase
from demur.review.tables import cases, group_tallies
from demur.storage.database import Database
from demur.webhooks.tables import outbox

RECEIPT_DAYS = 7
# Short transactions, so that predictions can commit in between.
CASES_AT_ONCE = 100
RECEIPTS_AT_ONCE = 2_000
# An answer may be a mask.
ANSWERS_AT_ONCE = 200


def forget_answers(database: Database, days: float) -> bool:
    """Remove one batch of the answers that labels are matched to. Return whether more are left."""
    old = select(answers.c.id).where(answers.c.at < time.time() - days * DAY)
    some = old.limit(ANSWERS_AT_ONCE).with_for_update(skip_locked=True)
    with database.writing() as connection:
        removed = connection.execute(delete(answers).where(answers.c.id.in_(some))).rowcount
    return removed == ANSWERS_AT_ONCE


def sweep(database: Database, retention_days: float | None) -> bool:
    """Remove one batch of expired sessions, receipts and cases. Return whether more are left."""
    now, receipts = time.time(), tables.receipts
    old = select(receipts.c.key).where(receipts.c.created_at < now - RECEIPT_DAYS * DAY)
    some = old.limit(RECEIPTS_AT_ONCE).with_for_update(skip_locked=True)
    with database.writing() as connection:
        connection.execute(delete(sessions).where(sessions.c.expires_at < now))
        expired = connection.execute(delete(receipts).where(receipts.c.key.in_(some))).rowcount
    if retention_days is None:
        return expired == RECEIPTS_AT_ONCE
    cutoff = now - retention_days * DAY
    with database.writing() as connection:
        removed = _remove_cases(connection, cutoff)
    if removed < CASES_AT_ONCE:
        with database.writing() as connection:
            _remove_groups(connection, cutoff)
        database.scrub()
    return removed == CASES_AT_ONCE or expired == RECEIPTS_AT_ONCE


def _remove_cases(connection: Connection, cutoff: float) -> int:
    undelivered = exists().where(outbox.c.case_id == cases.c.id)
    query = select(cases).where(
        cases.c.decided_at < cutoff,
        cases.c.state != "disputed",
        cases.c.held_until < time.time(),
        ~undelivered,
    )
    rows = connection.execute(query.limit(CASES_AT_ONCE).with_for_update(skip_locked=True))
    expired = [StoredCase(*row) for row in rows]
    connection.execute(delete(cases).where(cases.c.id.in_([case.id for case in expired])))
    latest: dict[str, float] = {}
    for case in expired:
        latest[case.stream_id] = max(case.created_at, latest.get(case.stream_id, 0))
    for stream_id, created_at in sorted(latest.items()):
        behind = (streams.c.id == stream_id) & (streams.c.purged_until < created_at)
        connection.execute(update(streams).where(behind).values(purged_until=created_at))
    return len(expired)


def _remove_groups(connection: Connection, cutoff: float) -> None:
    """A group's name may identify someone, so its counts go some time after its last case."""
    other = group_tallies.alias()
    idle = (
        select(other.c.group_name)
        .where(~exists().where(cases.c.group_name == other.c.group_name))
        .group_by(other.c.group_name)
        .having(func.max(other.c.changed_at) < cutoff)
    )
    connection.execute(delete(stream_groups).where(stream_groups.c.group_name.in_(idle)))
    connection.execute(delete(group_tallies).where(group_tallies.c.group_name.in_(idle)))
