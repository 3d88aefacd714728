"""Messages for the operator's webhook, stored with the change that they report."""

import json
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic import BaseModel
from sqlalchemy import Connection, delete, func, insert, select, update

from demur.schemas.monitoring import Deliveries
from demur.storage.database import Database
from demur.storage.schema import new_id
from demur.webhooks.tables import outbox

FIRST_RETRY_SECONDS = 1
LONGEST_RETRY_SECONDS = 3_600


@dataclass(frozen=True)
class Message:
    id: str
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
            select(outbox.c.id, outbox.c.body, outbox.c.attempts)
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

    def settle(self, messages: Sequence[Message], failures: Sequence[str | None]) -> None:
        """Delete the messages that were delivered, and set a time to retry the others."""
        with self._database.writing() as connection:
            for message, failure in zip(messages, failures, strict=True):
                this, attempts = outbox.c.id == message.id, message.attempts + 1
                retry = update(outbox).values(
                    attempts=attempts,
                    due_at=time.time() + retry_delay(attempts),
                    last_error=failure,
                )
                connection.execute((retry if failure else delete(outbox)).where(this))


def deliveries(connection: Connection) -> Deliveries:
    failed = select(outbox.c.last_error).where(outbox.c.last_error.is_not(None))
    return Deliveries(
        waiting=connection.execute(select(func.count()).select_from(outbox)).scalar_one(),
        last_error=connection.scalar(failed.order_by(outbox.c.due_at).limit(1)),
    )
