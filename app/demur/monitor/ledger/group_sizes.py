"""A model's images, in all and in each named group, from the hour of some moment on."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Select, func, select

from demur.monitor.ledger.counts import (
    GROUP_PREFIX,
    HOUR,
    group_part,
    is_group_part,
    read_counts,
    start_of,
)
from demur.monitor.ledger.measures import GroupMeasure, Measure
from demur.monitor.ledger.streams import stream_ids_of
from demur.monitor.ledger.tables import counts

NAMES_AT_ONCE = 1_000


def group_sizes(
    connection: Connection, model: str, since: float, names: Sequence[str]
) -> dict[str, int]:
    sizes, query = dict.fromkeys(names, 1), _sizes(stream_ids_of(connection, model), since)
    for first in range(0, len(names), NAMES_AT_ONCE):
        parts = [group_part(name) for name in names[first : first + NAMES_AT_ONCE]]
        for part, size in connection.execute(query.where(counts.c.part.in_(parts))):
            sizes[part.removeprefix(GROUP_PREFIX)] = int(size)
    return sizes


def smallest_group(connection: Connection, model: str, since: float) -> int:
    """An image that came without a group is a group of one."""
    sizes = _sizes(stream_ids_of(connection, model), since)
    size = sizes.where(is_group_part()).subquery().c.size
    smallest, grouped = connection.execute(select(func.min(size), func.sum(size))).one()
    return int(smallest) if grouped == images_since(connection, model, since) else 1


def images_since(connection: Connection, model: str, since: float) -> int:
    stream_ids, flow = stream_ids_of(connection, model), (Measure.ACCEPTED, Measure.REFERRED)
    by_stream = read_counts(connection, stream_ids, since=start_of(since, HOUR), measures=flow)
    return sum(each.total(*flow) for each in by_stream.values())


def _sizes(stream_ids: Sequence[str], since: float) -> Select[Any, Any]:
    # A verdict only moves an image from one measure to another, so the sum counts arrivals.
    size = func.sum(counts.c.amount)
    return (
        select(counts.c.part, size.label("size"))
        .where(counts.c.stream_id.in_(stream_ids), counts.c.period >= start_of(since, HOUR))
        .where(counts.c.measure != GroupMeasure.OPEN_AUDITS.value)
        .group_by(counts.c.part)
        .having(size > 0)
    )
