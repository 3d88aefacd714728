"""What happened in a period of whole days, gathered for an auditor."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select

from demur.access.keys import KEY_CHANGED, KEY_CREATED, KEY_REVOKED
from demur.core.costs import Prices
from demur.core.tags import describe_part, part_of
from demur.models.known_versions import SERVED, VERSION_CHANGED
from demur.monitor.guard.state import DECIDED, HELD, RESUMED
from demur.monitor.ledger.counts import DAY, Counts, read_counts
from demur.monitor.ledger.measures import Measure
from demur.monitor.ledger.streams import Stream, read_streams
from demur.monitor.ledger.tables import CHECKED, ledger
from demur.monitor.promises import promises, read_samples
from demur.monitor.schemas import Promise, Share, Workload
from demur.monitor.shares import share
from demur.monitor.workload import verdict_seconds, workload
from demur.review.erasure import ERASED, GROUP_ERASED
from demur.storage.events import Event, events

# Of each list. The report says when there were more.
MOST_ROWS = 1_000
CHANGES = (
    *(VERSION_CHANGED, "model.forgotten", "classes.changed"),
    *(KEY_CREATED, KEY_CHANGED, KEY_REVOKED),
    *("retraining.started", "retraining.stopped", "backup.begun", "backup.restored"),
)


@dataclass(frozen=True)
class Traffic:
    """Of one stream."""

    stream: Stream
    accepted: int
    referred: int
    held: int
    # The random share of the accepted ones.
    error: Share
    unanswered: int
    deleted: int
    # As they stand now, by all of the stream's audits.
    promises: list[Promise]
    work: Workload

    @property
    def tags(self) -> str:
        return describe_part(self.stream.part) if self.stream.part else ""


def gather(
    connection: Connection, since: int, until: int, readers: int, prices: Mapping[str, Prices]
) -> dict[str, Any]:
    """The values of the report's template. A list has one row too many if it was cut short."""
    in_period = (events.c.at >= since) & (events.c.at < until)
    streams = read_streams(connection)
    totals = select(events.c.actor, events.c.action, func.count().label("times"))
    totals = totals.add_columns(
        func.min(events.c.at).label("first"), func.max(events.c.at).label("last")
    )
    totals = totals.where(in_period, events.c.action != DECIDED).group_by("actor", "action")
    erased: Counter[str] = Counter()
    for details in connection.scalars(
        select(events.c.details).where(in_period).filter_by(action=ERASED)
    ):
        erased.update({kind: len(ids) for kind, ids in details.items()})
    # A hold that was in force at the start is part of the period too.
    last_of_holds = {
        (event.model, part_of(event.details["tags"])): event
        for event in _read(connection, (HELD, RESUMED), events.c.at < since, most=None)
    }
    served = {
        event.model: event for event in _read(connection, [SERVED], events.c.at < since, most=None)
    }
    return {
        "traffic": _traffic(connection, streams, since, until, readers, prices),
        "errors": _errors(connection, streams, since, until),
        "served": [*served.values(), *_read(connection, [SERVED], in_period)],
        "holds": [
            *(event for event in last_of_holds.values() if event.action == HELD),
            *_read(connection, (HELD, RESUMED), in_period),
        ],
        "changes": _read(connection, CHANGES, in_period),
        "erasures": _read(connection, (ERASED, GROUP_ERASED), in_period),
        "erased": erased,
        "activity": connection.execute(totals.order_by("actor", "action")).all(),
        "log_begins": connection.scalar(select(func.min(events.c.at))),
        "most_rows": MOST_ROWS,
    }


def _read(
    connection: Connection,
    actions: Collection[str],
    period: ColumnElement[bool],
    most: int | None = MOST_ROWS + 1,
) -> list[Event]:
    query = select(events).where(events.c.action.in_(actions), period)
    rows = connection.execute(query.order_by(events.c.at, events.c.id).limit(most))
    return [Event.of(row) for row in rows]


def _traffic(
    connection: Connection,
    streams: dict[str, Stream],
    since: int,
    until: int,
    readers: int,
    prices: Mapping[str, Prices],
) -> list[Traffic]:
    by_stream = read_counts(connection, since=since, until=until)
    by_model = defaultdict[str, Counts](Counts)
    for stream_id, counts in by_stream.items():
        by_model[streams[stream_id].model.name] += counts
    days = max(1, (min(until, time.time()) - since) / DAY)
    found = []
    for stream_id, counts in by_stream.items():
        stream, wrong = streams[stream_id], counts.total(Measure.AUDIT_WRONG)
        seconds = verdict_seconds(by_model[stream.model.name])
        if counts.total(Measure.ACCEPTED, Measure.REFERRED):
            traffic = Traffic(
                stream,
                accepted=counts.total(Measure.ACCEPTED),
                referred=counts.total(Measure.REFERRED),
                held=counts.total(Measure.HELD),
                error=share(wrong, wrong + counts.total(Measure.AUDIT_RIGHT)),
                unanswered=counts.total(Measure.AUDIT_OPEN, Measure.AUDIT_UNUSABLE),
                deleted=counts.total(Measure.AUDIT_DELETED),
                promises=promises(stream, read_samples(connection, stream)),
                work=workload(counts, days, seconds, readers, prices.get(stream.model.name)),
            )
            found.append(traffic)
    return sorted(found, key=lambda each: (each.stream.model.name, -each.accepted))


def _errors(
    connection: Connection, streams: dict[str, Stream], since: int, until: int
) -> list[Any]:
    """The answers that went out alone, and that an audit found wrong."""
    column = ledger.c
    query = select(*column["id", "at", "model", "case_id", "state", "lottery", "sample_rate"])
    query = query.where(CHECKED, column.stream_id.in_(streams), ~column.referred, ~column.held)
    query = query.where(column.at >= since, column.at < until, column.result == "wrong")
    return list(connection.execute(query.order_by(column.at + 0).limit(MOST_ROWS + 1)))
