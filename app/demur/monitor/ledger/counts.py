"""Reading the running counts, for any part of the traffic and any span of time."""

from collections import Counter, defaultdict
from collections.abc import Collection
from enum import StrEnum

from sqlalchemy import ColumnElement, Connection, func, select

from demur.monitor.ledger.measures import IMAGES
from demur.monitor.ledger.tables import counts

HOUR = 3_600
DAY = 24 * HOUR
# The `period` of the totals since a stream began.
ALL_TIME = 0
ALL_TRAFFIC = ""
GROUP_PREFIX = "group:"


class Unit(StrEnum):
    """What counts once. Groups are counted only under a policy that was calibrated by group."""

    IMAGE = "image"
    # `groups.py` explains the difference.
    GROUP = "group"
    SURPLUS_GROUP = "surplus_group"


class Counts(defaultdict[str, Counter[str]]):
    """For each measure, its count by class."""

    def __init__(self) -> None:
        super().__init__(Counter)

    def total(self, *measures: str) -> int:
        return sum(self[measure].total() for measure in measures)

    def __add__(self, other: "Counts") -> "Counts":
        joined = Counts()
        for part in (self, other):
            for measure, by_class in part.items():
                joined[measure].update(by_class)
        return joined


def start_of(seconds: float, length: int) -> int:
    """The start of the hour or the day in which that moment lies."""
    return int(seconds // length) * length


def group_part(name: str) -> str:
    return GROUP_PREFIX + name


def is_group_part() -> ColumnElement[bool]:
    # A range can use the primary key, and ";" is the character after ":".
    return (counts.c.part >= GROUP_PREFIX) & (counts.c.part < GROUP_PREFIX[:-1] + ";")


def read_counts(
    connection: Connection,
    stream_ids: Collection[str] | None = None,
    *,
    since: float | None = None,
    until: float | None = None,
    part: str = ALL_TRAFFIC,
    unit: Unit = Unit.IMAGE,
    measures: Collection[str] | None = None,
) -> defaultdict[str, Counts]:
    """By stream: the counts of the periods from `since` on, or else of all time."""
    conditions = _conditions(stream_ids, since, part, unit, measures)
    if until is not None:
        conditions.append(counts.c.period < until)
    key = (counts.c.stream_id, counts.c.measure, counts.c.label)
    query = select(*key, func.sum(counts.c.amount)).where(*conditions).group_by(*key)
    found = defaultdict[str, Counts](Counts)
    for stream_id, measure, label, amount in connection.execute(query):
        if amount:
            found[stream_id][measure][label] = int(amount)
    return found


def read_periods(
    connection: Connection,
    stream_ids: Collection[str] | None,
    measures: Collection[str],
    length: int,
    since: float = 0,
) -> defaultdict[int, Counts]:
    """The counts of images in all those streams together, by hour or by day."""
    conditions = _conditions(stream_ids, since, ALL_TRAFFIC, Unit.IMAGE, measures)
    key = (counts.c.period, counts.c.measure, counts.c.label)
    query = select(*key, func.sum(counts.c.amount)).where(*conditions).group_by(*key)
    found = defaultdict[int, Counts](Counts)
    for period, measure, label, amount in connection.execute(query):
        found[start_of(period, length)][measure][label] += int(amount)
    return found


def first_hours(
    connection: Connection, stream_ids: Collection[str] | None, since: float
) -> dict[str, int]:
    """By stream: the first hour from `since` on that had an image."""
    conditions = _conditions(stream_ids, since, ALL_TRAFFIC, Unit.IMAGE, IMAGES)
    query = select(counts.c.stream_id, func.min(counts.c.period)).where(*conditions)
    return {row[0]: row[1] for row in connection.execute(query.group_by(counts.c.stream_id))}


def _conditions(
    stream_ids: Collection[str] | None,
    since: float | None,
    part: str,
    unit: Unit,
    measures: Collection[str] | None,
) -> list[ColumnElement[bool]]:
    period = counts.c.period
    in_time = period == ALL_TIME if since is None else period >= max(int(since), ALL_TIME + 1)
    conditions = [counts.c.part == part, in_time, counts.c.unit == unit.value]
    if stream_ids is not None:
        conditions.append(counts.c.stream_id.in_(stream_ids))
    if measures is not None:
        conditions.append(counts.c.measure.in_([str(measure) for measure in measures]))
    return conditions
