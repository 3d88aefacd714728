"""Removing what is no longer needed. An open or disputed case is never removed."""

import math
import time

from sqlalchemy import Connection, delete, exists, func, select, update

from demur.access.keys import sessions
from demur.core.settings import Settings
from demur.monitor.ledger.counts import DAY, GROUP_PREFIX, HOUR, is_group_part
from demur.monitor.ledger.groups import rename_entries
from demur.monitor.ledger.tables import EXPIRES, counts, group_units, ledger, streams
from demur.monitor.webhooks.outbox import outbox
from demur.review import erasure, tables
from demur.review.stored_cases import StoredCase
from demur.review.tables import cases, kept_images
from demur.storage.database import Database
from demur.storage.events import DEMUR, latest_event, record_event

RECEIPT_DAYS = 7
ANSWERS_EXPIRED, CASES_EXPIRED = "answers.expired", "cases.expired"
# Short transactions, so that predictions can commit in between.
CASES_AT_ONCE = 100
RECEIPTS_AT_ONCE = 2_000
# An answer may be a mask.
ANSWERS_AT_ONCE = 200
IMAGES_AT_ONCE = 50


def forget_answers(database: Database, settings: Settings) -> bool:
    """Remove one batch of accepted answers, and of their images. Return whether more are left."""
    longest = (settings.retention_days or math.inf) * DAY
    image_seconds = min(settings.keep_image_hours * HOUR, longest)
    answer_seconds = max(min(settings.label_days * DAY, longest), image_seconds)
    old_images = select(kept_images.c.entry_id).where(
        kept_images.c.at < time.time() - image_seconds
    )
    old_answers = select(ledger.c.id).where(EXPIRES, ledger.c.at < time.time() - answer_seconds)
    some_images = old_images.limit(IMAGES_AT_ONCE).with_for_update(skip_locked=True)
    some_answers = old_answers.limit(ANSWERS_AT_ONCE).with_for_update(skip_locked=True)
    with database.writing() as connection:
        images = connection.execute(
            delete(kept_images).where(kept_images.c.entry_id.in_(some_images))
        ).rowcount
        answers = connection.execute(delete(ledger).where(ledger.c.id.in_(some_answers))).rowcount
        if images or answers:
            _log_expiry(connection, answer_seconds, image_seconds)
    if 0 < images < IMAGES_AT_ONCE:
        database.scrub()
    return images == IMAGES_AT_ONCE or answers == ANSWERS_AT_ONCE


def _log_expiry(connection: Connection, answer_seconds: float, image_seconds: float) -> None:
    """Some expire every minute, so the log gets the rule, once a day and whenever it changes."""
    rule = {"after_days": answer_seconds / DAY, "images_after_hours": image_seconds / HOUR}
    latest = latest_event(connection, ANSWERS_EXPIRED)
    if latest is None or latest.details != rule or latest.at < time.time() - DAY:
        record_event(connection, DEMUR, ANSWERS_EXPIRED, details=rule)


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
    database.holds_deleted |= removed > 0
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
    latest: dict[str, float] = {}
    for case in expired:
        latest[case.stream_id] = max(case.created_at, latest.get(case.stream_id, 0))
    for stream_id, created_at in sorted(latest.items()):
        behind = (streams.c.id == stream_id) & (streams.c.purged_until < created_at)
        connection.execute(update(streams).where(behind).values(purged_until=created_at))
    if expired:
        theirs = select(ledger.c.id).where(ledger.c.case_id.in_([case.id for case in expired]))
        removed = erasure.remove(connection, connection.scalars(theirs).all())
        record_event(connection, DEMUR, CASES_EXPIRED, details=removed.ids)
    return len(expired)


def _remove_groups(connection: Connection, cutoff: float) -> None:
    """A group's name may identify someone, so its counts go some time after its last case."""
    name = func.substr(counts.c.part, len(GROUP_PREFIX) + 1)
    idle = (
        select(counts.c.part)
        .where(is_group_part(), ~exists().where(cases.c.group_name == name))
        .group_by(counts.c.part)
        .having(func.max(counts.c.period) + HOUR <= cutoff)
    )
    in_ledger = idle.where(exists().where(ledger.c.group_name == name))
    for part in connection.scalars(in_ledger).all():
        rename_entries(connection, part.removeprefix(GROUP_PREFIX))
    connection.execute(
        delete(group_units).where((GROUP_PREFIX + group_units.c.group_name).in_(idle))
    )
    connection.execute(delete(counts).where(counts.c.part.in_(idle.correlate(None))))
