"""Messages for the operator's webhook, stored with the change that they report."""

import json
import logging
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic import BaseModel
from sqlalchemy import (
    Column,
    Connection,
    Double,
    ForeignKey,
    Index,
    Integer,
    Table,
    Text,
    delete,
    func,
    insert,
    select,
    update,
)

from demur.monitor.schemas import Deliveries
from demur.storage.database import Database, insert_into
from demur.storage.schema import Id, metadata, new_id

outbox = Table(
    "outbox",
    metadata,
    Column("id", Id, primary_key=True),
    Column("case_id", Id, ForeignKey("review_cases.id", ondelete="CASCADE")),
    Column("body", Text, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("due_at", Double, nullable=False),
    Column("last_error", Text),
    Index("outbox_by_due", "due_at"),
    Index("outbox_by_case", "case_id"),
)


FIRST_RETRY_SECONDS = 1
LONGEST_RETRY_SECONDS = 3_600
# These take about a week.
MOST_ATTEMPTS = 200
# This row is no message, and never comes due. Its `attempts` counts the messages given up on.
GIVEN_UP = {"id": "given-up", "body": "", "due_at": 1e18}

log = logging.getLogger("demur")


@dataclass(frozen=True)
class Failure:
    reason: str
    # The time before which the receiver wants no further try.
    not_before: float = 0


@dataclass(frozen=True)
class Message:
    id: str
    case_id: str | None
    body: str
    attempts: int


def retry_delay(failures: int) -> float:
    doubled = FIRST_RETRY_SECONDS * 2.0 ** min(failures - 1, 30)
    return min(doubled, LONGEST_RETRY_SECONDS) * random.uniform(0.75, 1)


class Outbox:
    def __init__(self, database: Database, *, enabled: bool) -> None:
        self._database = database
        self.enabled = enabled

    def add(
        self, connection: Connection, kind: str, data: BaseModel, case_id: str | None = None
    ) -> None:
        if not self.enabled:
            return
        now = datetime.now(UTC)
        body = {"type": kind, "timestamp": now.isoformat(), "data": data.model_dump(mode="json")}
        row = {"id": new_id(), "case_id": case_id, "body": json.dumps(body), "attempts": 0}
        connection.execute(insert(outbox), row | {"due_at": now.timestamp()})

    def take_due(self, most: int, for_seconds: float) -> list[Message]:
        """No other replica takes these for a while. If this one dies, they come due again."""
        due = (
            select(outbox.c.id, outbox.c.case_id, outbox.c.body, outbox.c.attempts)
            .where(outbox.c.due_at <= time.time())
            .order_by(outbox.c.due_at)
        )
        with self._database.reading() as connection:
            if connection.execute(due.limit(1)).first() is None:
                return []
        with self._database.writing() as connection:
            rows = connection.execute(due.limit(most).with_for_update(skip_locked=True))
            messages = [Message(*row) for row in rows]
            taken = outbox.c.id.in_([message.id for message in messages])
            connection.execute(update(outbox).where(taken).values(due_at=time.time() + for_seconds))
        return messages

    def settle(self, messages: Sequence[Message], failures: Sequence[Failure | None]) -> None:
        """Set a time to retry each message that failed and has attempts left. Delete the others."""
        with self._database.writing() as connection:
            for message, failure in zip(messages, failures, strict=True):
                this, attempts = outbox.c.id == message.id, message.attempts + 1
                if failure and attempts < MOST_ATTEMPTS:
                    asked = min(failure.not_before - time.time(), LONGEST_RETRY_SECONDS)
                    due_at = time.time() + max(retry_delay(attempts), asked)
                    retry = {"attempts": attempts, "due_at": due_at, "last_error": failure.reason}
                    connection.execute(update(outbox).where(this).values(retry))
                    continue
                connection.execute(delete(outbox).where(this))
                if failure:
                    _give_up(connection, message, failure)


def _give_up(connection: Connection, message: Message, failure: Failure) -> None:
    first = insert_into(connection.dialect.name, outbox).values(GIVEN_UP | {"attempts": 1})
    one_more = {"attempts": outbox.c.attempts + 1}
    connection.execute(first.on_conflict_do_update(index_elements=["id"], set_=one_more))
    about = f" of case {message.case_id}" if message.case_id else ""
    kind = json.loads(message.body)["type"]
    log.error("Gave up on the webhook message %s%s: %s", kind, about, failure.reason)


def deliveries(connection: Connection) -> Deliveries:
    failed = select(outbox.c.last_error).where(outbox.c.last_error.is_not(None))
    is_count = outbox.c.id == GIVEN_UP["id"]
    return Deliveries(
        waiting=connection.execute(select(func.count()).where(~is_count)).scalar_one(),
        given_up=connection.scalar(select(outbox.c.attempts).where(is_count)) or 0,
        last_error=connection.scalar(failed.order_by(outbox.c.due_at).limit(1)),
    )
