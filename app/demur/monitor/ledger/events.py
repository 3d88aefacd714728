"""The log of what was done to a model, and by whom."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, insert, select, text, update

from demur.monitor.ledger.tables import events
from demur.storage.schema import new_id

UNANNOUNCED = text("unannounced")


@dataclass(frozen=True)
class Event:
    id: str
    at: float
    actor: str
    action: str
    model: str | None
    details: dict[str, Any]


def record_event(
    connection: Connection,
    actor: str,
    action: str,
    model: str | None,
    details: dict[str, Any] | None = None,
    *,
    announce: bool = False,
) -> None:
    """With `announce`, a running service passes it on to its webhook, wherever it was recorded."""
    event = Event(new_id(), time.time(), actor, action, model, details or {})
    connection.execute(insert(events), vars(event) | {"unannounced": announce})


def read_events(connection: Connection, model: str, actions: Collection[str]) -> list[Event]:
    """The oldest first."""
    query = select(events).where(events.c.model == model, events.c.action.in_(actions))
    return [_event(row) for row in connection.execute(query.order_by(events.c.at))]


def has_unannounced(connection: Connection) -> bool:
    return connection.scalar(select(events.c.id).where(UNANNOUNCED).limit(1)) is not None


def take_unannounced(connection: Connection) -> list[Event]:
    """Each is given to one replica only."""
    taken = update(events).where(UNANNOUNCED).values(unannounced=False).returning(events)
    return sorted(map(_event, connection.execute(taken)), key=lambda event: event.id)


def _event(row: Row[*tuple[Any, ...]]) -> Event:
    return Event(row.id, row.at, row.actor, row.action, row.model, row.details)
