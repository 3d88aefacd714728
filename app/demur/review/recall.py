"""The answers that went out alone before a hold, and sending the kept images of those to review."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace

from sqlalchemy import ColumnElement, Connection, delete, false, func, or_, select, tuple_

from demur.core.tags import part_of
from demur.monitor.ledger.entries import LedgerEntry
from demur.monitor.ledger.posting import Posting
from demur.monitor.ledger.streams import read_streams, streams_within
from demur.monitor.ledger.tables import ledger, streams
from demur.monitor.schemas import Hold, HoldReport
from demur.review.intake import ForReview, new_case, open_cases
from demur.review.tables import kept_images
from demur.storage.database import Database
from demur.storage.schema import new_id
from demur.tasks import REPLIES

# An image may be large, and predictions must be able to commit in between.
IMAGES_AT_ONCE = 8
ANSWERS_AT_ONCE = 500


def _went_out_alone(hold: Hold) -> ColumnElement[bool]:
    found = (ledger.c.model == hold.model) & (ledger.c.at >= hold.since.timestamp())
    part = part_of(hold.tags)
    if hold.cause != "request":
        found &= ledger.c.stream_id.in_(select(streams.c.id).filter_by(part=part))
    elif part:
        found &= ledger.c.stream_id.in_(streams_within(part))
    return found & ~ledger.c.referred & ~ledger.c.held


def report(connection: Connection, hold: Hold) -> HoldReport:
    query = select(func.count(), func.count(ledger.c.case_id)).where(_went_out_alone(hold))
    answers, cases = connection.execute(query).one()
    return HoldReport(**dict(hold), answered_alone=answers, in_review=cases)


def read_answers(
    connection: Connection, hold: Hold, after: LedgerEntry | None = None
) -> list[LedgerEntry]:
    """One page of them, in the order in which they went out."""
    query = select(ledger).where(_went_out_alone(hold)).order_by(ledger.c.at, ledger.c.id)
    if after is not None:
        query = query.where(tuple_(ledger.c.at, ledger.c.id) > (after.at, after.id))
    return [LedgerEntry(*row) for row in connection.execute(query.limit(ANSWERS_AT_ONCE))]


def send_to_review(database: Database, holds: Iterable[Hold]) -> bool:
    """Make cases of a few kept images. Return whether more may be left."""
    column = kept_images.c
    held = [
        (column.model == hold.model) & (column.at >= hold.since.timestamp()) & _went_out_alone(hold)
        for hold in holds
    ]
    due = select(column.entry_id).join_from(kept_images, ledger, ledger.c.id == column.entry_id)
    due = due.where(or_(false(), *held)).order_by(column.at)
    with database.reading() as connection:
        ids = connection.scalars(due.limit(IMAGES_AT_ONCE)).all()
    if ids:
        with database.writing() as connection:
            _recall(connection, ids)
    return bool(ids)


def _recall(connection: Connection, ids: Sequence[str]) -> None:
    taken = delete(kept_images).where(kept_images.c.entry_id.in_(ids)).returning(kept_images)
    kept = {row.entry_id: row for row in connection.execute(taken)}
    # An image whose truth has come meanwhile needs no reviewer.
    unseen = select(ledger).where(ledger.c.id.in_(kept), ledger.c.state == "unseen")
    rows = connection.execute(unseen.order_by(ledger.c.id).with_for_update()).all()
    known = read_streams(connection, {row.stream_id for row in rows})
    posting, cases, originals = Posting(), [], []
    for entry in (LedgerEntry(*row) for row in rows):
        image, case_id = kept[entry.id], new_id()
        case = new_case(case_id, entry, REPLIES.validate_json(image.assessment), image.file_name)
        cases.append(replace(case, doubt=1))
        assessment = json.loads(image.assessment)
        assessment["referral"]["case"] = case_id
        originals.append(
            ForReview(image.file_name, json.dumps(assessment), image.for_review, image.image)
        )
        recalled = replace(entry, case_id=case_id, state="open", answer=None)
        posting.change(known[entry.stream_id], entry, recalled)
    open_cases(connection, cases, originals, posting)
