"""Counting each group once, for a policy that was calibrated by group.

A group counts through its image with the lowest lottery number, which is a random one.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from sqlalchemy import Connection, select

from demur.monitor.ledger.counts import Unit
from demur.monitor.ledger.entries import LedgerEntry
from demur.monitor.ledger.measures import Measure, Measures
from demur.monitor.ledger.tables import group_units
from demur.storage.database import insert_into

# Only this many of a stream's newest groups still take in images. If all did, the images that stand
# for them would be drawn again and again, and sooner or later show a wrong status.
GROWING_GROUPS = 10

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
