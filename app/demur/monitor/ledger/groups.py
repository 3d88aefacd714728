"""The sizes of groups, and counting each once for a policy that was calibrated by group.

A group counts through its image with the lowest lottery number, which is a random one.
"""

import secrets
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Select, delete, func, select, update

from demur.monitor.ledger.counts import (
    GROUP_PREFIX,
    HOUR,
    Counts,
    Unit,
    group_part,
    is_group_part,
    read_counts,
    start_of,
)
from demur.monitor.ledger.entries import LedgerEntry
from demur.monitor.ledger.measures import GroupMeasure, Measure, Measures
from demur.monitor.ledger.streams import stream_ids_of, streams_within
from demur.monitor.ledger.tables import counts, group_units, ledger
from demur.storage.database import add_amounts, insert_into

# Only this many of a stream's newest groups still take in images. If all did, the images that stand
# for them would be drawn again and again, and sooner or later show a wrong status.
GROWING_GROUPS = 10

# Among a group's counts: how many of its images have been deleted or erased.
REMOVED = "removed"
# Those that count an image a second time.
NO_ARRIVALS = (GroupMeasure.OPEN_AUDITS.value, REMOVED)
# How the random name of an erased group begins.
NAMELESS = "\x1berased "

# A stream's id and a group's name.
GroupKey = tuple[str, str]


def chance_of_lowest(number: float, images: int) -> float:
    """The chance that the lowest of so many lottery numbers is at most `number`.

    For a group's own lowest number, this is uniform from 0 to 1 whatever the group's size. So it
    serves as the lottery number of the group.
    """
    return float(1 - (1 - number) ** images)


@dataclass
class GroupUnit:
    stream_id: str
    group_name: str
    first_at: float
    first_image: str
    images: int = 0
    # The rest describe the image that stands for the group.
    lottery: float = 1
    sample_rate: float = 0
    referred: bool | None = None
    entry_id: str | None = None
    measures: Measures = field(default_factory=list)

    def add(self, entry: LedgerEntry) -> None:
        self.images += 1
        if entry.lottery < self.lottery:
            self.lottery, self.sample_rate = entry.lottery, entry.sample_rate
            self.referred, self.entry_id, self.measures = entry.referred, entry.id, []

    @property
    def unit(self) -> Unit:
        """Large groups are likelier to have an audit. Without the surplus ones, sizes are fair."""
        is_drawn = chance_of_lowest(self.lottery, self.images) < self.sample_rate
        return Unit.GROUP if is_drawn else Unit.SURPLUS_GROUP

    def counts_as(self) -> Measures:
        measures = list(self.measures)
        if self.referred is not None:
            decision = Measure.POLICY_REFERRED if self.referred else Measure.POLICY_ACCEPTED
            measures.append((decision, ""))
        if self.images and self.lottery >= self.sample_rate:
            measures.append((Measure.UNSAMPLED, ""))
        return measures


def growing_groups(connection: Connection, stream_ids: Collection[str]) -> set[GroupKey]:
    column = group_units.c
    newest = select(column.group_name).order_by(column.first_at.desc()).limit(GROWING_GROUPS)
    return {
        (stream_id, name)
        for stream_id in stream_ids
        for name in connection.scalars(newest.where(column.stream_id == stream_id))
    }


def lock_groups(
    connection: Connection, keys: Collection[GroupKey], begun: list[GroupUnit]
) -> dict[GroupKey, GroupUnit]:
    """In one order, so that replicas cannot deadlock. `begun` are stored unless they exist."""
    _store(connection, begun, replace=False)
    key = group_units.c.stream_id, group_units.c.group_name
    streams, names = (set(part) for part in zip(*keys, strict=True))
    query = select(group_units).where(key[0].in_(streams), key[1].in_(names))
    rows = connection.execute(query.order_by(*key).with_for_update())
    return {(row.stream_id, row.group_name): GroupUnit(*row) for row in rows}


def save_groups(connection: Connection, groups: list[GroupUnit]) -> None:
    _store(connection, groups, replace=True)


def first_images(connection: Connection, stream_id: str, groups: Collection[str]) -> set[str]:
    """The ids of the images that began these groups."""
    query = select(group_units.c.first_image).where(
        group_units.c.stream_id == stream_id, group_units.c.group_name.in_(groups)
    )
    return set(connection.scalars(query))


def _store(connection: Connection, groups: list[GroupUnit], *, replace: bool) -> None:
    """Without `replace`, a row that exists is only locked."""
    if groups:
        insert = insert_into(connection.dialect.name, group_units)
        columns = dict(insert.excluded) if replace else {"images": group_units.c.images}
        connection.execute(
            insert.on_conflict_do_update(
                index_elements=list(group_units.primary_key), set_=columns
            ),
            [vars(group) for group in groups],
        )


def is_emptied(connection: Connection, name: str) -> bool:
    """Whether every image that came with this group has been removed."""
    found = sum(read_counts(connection, since=0, part=group_part(name)).values(), Counts())
    return found.total(REMOVED) >= found.total(*found.keys() - NO_ARRIVALS)


def forget_name(connection: Connection, name: str, part: str = "") -> bool:
    """Give a group a random name, and keep only its size. Return whether there was such a group.

    It goes on counting as one unit, in the promises, the guard and the fair sample.
    """
    streams = streams_within(part)
    nameless = rename_entries(connection, name, part)
    units = (
        update(group_units).filter_by(group_name=name).where(group_units.c.stream_id.in_(streams))
    )
    connection.execute(units.values(group_name=nameless, first_image="", entry_id=None))
    own = delete(counts).filter_by(part=group_part(name)).where(counts.c.stream_id.in_(streams))
    rows = connection.execute(own.returning(counts)).all()
    sizes: Counter[tuple[object, ...]] = Counter()
    for row in rows:
        if row.measure not in NO_ARRIVALS:
            place = (group_part(nameless), row.period, row.stream_id, row.unit)
            sizes[*place, GroupMeasure.DELETED.value, ""] += row.amount
    add_amounts(connection, counts, sizes)
    return bool(rows)


def rename_entries(connection: Connection, name: str, part: str = "") -> str:
    """Give the entries of the group's deleted cases a random name, and return that."""
    nameless, column = NAMELESS + secrets.token_hex(16), ledger.c
    left = update(ledger).filter_by(group_name=name, case_id=None)
    left = left.where(column.state.in_(["closed", "deleted"]))
    left = left.where((column.stream_id + "").in_(streams_within(part)))
    connection.execute(left.values(group_name=nameless))
    return nameless


def all_names(connection: Connection) -> set[str]:
    parts = connection.scalars(select(counts.c.part).where(is_group_part()).distinct())
    names = (part.removeprefix(GROUP_PREFIX) for part in parts)
    return {name for name in names if not name.startswith(NAMELESS)}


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
        .where(counts.c.measure.not_in(NO_ARRIVALS))
        .group_by(counts.c.part)
        .having(size > 0)
    )
