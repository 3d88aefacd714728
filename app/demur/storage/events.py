"""The log of who changed, opened, exported or deleted what.

The database refuses to change or remove an event, so none may hold a reference, a group's name or
a file's name.
"""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Connection,
    Double,
    Index,
    Row,
    Table,
    Text,
    select,
    text,
    update,
)

from demur.storage.database import insert_into
from demur.storage.schema import Id, metadata, new_id, only_where

# The author of what nobody asked for.
DEMUR = "Demur"
UNANNOUNCED = text("unannounced")

events = Table(
    "events",
    metadata,
    Column("id", Id, primary_key=True),
    Column("at", Double, nullable=False),
    Column("actor", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("model", Text),
    Column("details", JSON, nullable=False),
    # The one thing that may change: it is cleared once the webhook has been told.
    Column("unannounced", Boolean, nullable=False),
    Column("subject", Id),
    Index("events_by_model", "model", "action", "at"),
    Index("events_unannounced", "id", **only_where(UNANNOUNCED)),
    Index("events_in_order", "at"),
    Index("events_by_action", "action", "at"),
    Index("events_by_subject", "subject", "at", **only_where(text("subject IS NOT NULL"))),
)


@dataclass(frozen=True)
class Event:
    actor: str
    action: str
    model: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    # The id of the one case or answer that it is about, if any.
    subject: str | None = None
    id: str = field(default_factory=new_id)
    at: float = field(default_factory=lambda: time.time())

    @classmethod
    def of(cls, row: Row[*tuple[Any, ...]]) -> "Event":
        return cls(row.actor, row.action, row.model, row.details, row.subject, row.id, row.at)


def record_event(
    connection: Connection,
    actor: str,
    action: str,
    model: str | None = None,
    details: dict[str, Any] | None = None,
    *,
    announce: bool = False,
) -> None:
    """With `announce`, a running service passes it on to its webhook, wherever it was recorded."""
    store_events(connection, [Event(actor, action, model, details or {})], announce=announce)


def store_events(connection: Connection, new: Sequence[Event], *, announce: bool = False) -> None:
    """Those that are stored already are passed over."""
    if new:
        insert = insert_into(connection.dialect.name, events).on_conflict_do_nothing()
        connection.execute(insert, [vars(event) | {"unannounced": announce} for event in new])


def read_events(connection: Connection, model: str, actions: Collection[str]) -> list[Event]:
    """The oldest first."""
    query = select(events).where(events.c.model == model, events.c.action.in_(actions))
    return [Event.of(row) for row in connection.execute(query.order_by(events.c.at))]


def latest_event(connection: Connection, action: str, model: str | None = None) -> Event | None:
    query = select(events).filter_by(action=action, model=model)
    row = connection.execute(query.order_by(events.c.at.desc()).limit(1)).first()
    return None if row is None else Event.of(row)


def has_unannounced(connection: Connection) -> bool:
    return connection.scalar(select(events.c.id).where(UNANNOUNCED).limit(1)) is not None


def take_unannounced(connection: Connection) -> list[Event]:
    """Each is given to one replica only."""
    taken = update(events).where(UNANNOUNCED).values(unannounced=False).returning(events)
    return sorted(map(Event.of, connection.execute(taken)), key=lambda event: event.id)
