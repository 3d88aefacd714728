"""The running counts that promises are judged on, by day and for all time.

They count by the unit that the promise is about. That is the image, unless the policy was
calibrated by group. Then each group counts once, through its image with the lowest lottery number,
which is a random one of its images.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from sqlalchemy import Connection, select

from demur.monitor.tables import stream_groups, trials
from demur.monitor.tallies import DAY
from demur.storage.counters import add_amounts
from demur.storage.database import insert_into

# The `period` of the totals since a stream began.
ALL_TIME = 0
# Only this many of a stream's newest groups still take in images. If all did, the images that stand
# for them would be drawn again and again, and sooner or later show a wrong status.
GROWING_GROUPS = 10


class Trial(StrEnum):
    """What a unit counts as."""

    # Every unit is one of these two.
    ACCEPTED = "accepted"
    REFERRED = "referred"
    # Outside the random sample. Counted only for a policy that was calibrated by group.
    UNSAMPLED = "unsampled"
    # The rest are within the random sample. These go by the model's class; "open" includes
    # disputed, and "deleted" means deleted while open.
    AUDIT_RIGHT = "audit_right"
    AUDIT_WRONG = "audit_wrong"
    AUDIT_OPEN = "audit_open"
    AUDIT_DELETED = "audit_deleted"
    REFERRAL_OPEN = "referral_open"
    REFERRAL_DELETED = "referral_deleted"
    # These go by the reviewer's class.
    TRUE = "true"
    MISSED = "missed"


# Values of `Trial`, each with its class.
Measures = Sequence[tuple[str, str]]
# A stream's id and a group's name.
GroupKey = tuple[str, str]


@dataclass(frozen=True)
class GroupImage:
    id: str
    at: float
    lottery: float
    audit_rate: float
    referred: bool
    case_id: str | None


@dataclass
class StoredGroup:
    stream_id: str
    group_name: str
    first_at: float
    first_image: str
    images: int = 0
    # The rest describe the image that stands for the group.
    lottery: float = 1
    audit_rate: float = 0
    referred: bool | None = None
    case_id: str | None = None
    measures: Measures = field(default_factory=list)

    def add(self, image: GroupImage) -> None:
        self.images += 1
        if image.lottery < self.lottery:
            self.lottery, self.audit_rate = image.lottery, image.audit_rate
            self.referred, self.case_id, self.measures = image.referred, image.case_id, []

    @property
    def spare(self) -> bool:
        """False for a share of groups equal to the audit rate, whatever their sizes.

        A large group is likelier to have an audit than a small one, so the audited groups are no
        fair sample. The chance of a lowest number this low is uniform for a group of any size.
        """
        return 1 - (1 - self.lottery) ** self.images >= self.audit_rate

    def counts_as(self) -> Measures:
        measures = list(self.measures)
        if self.referred is not None:
            measures.append((Trial.REFERRED if self.referred else Trial.ACCEPTED, ""))
        if self.images and self.lottery >= self.audit_rate:
            measures.append((Trial.UNSAMPLED, ""))
        return measures


@dataclass(frozen=True)
class _CaseChange:
    id: str
    at: float
    before: Measures
    now: Measures


class TrialChanges:
    """Changes to the counts, gathered so that a few statements write them all."""

    def __init__(self) -> None:
        self._amounts: Counter[tuple[int, str, bool, str, str]] = Counter()
        self._images: dict[GroupKey, list[GroupImage]] = defaultdict(list)
        self._cases: dict[GroupKey, list[_CaseChange]] = defaultdict(list)

    def add(
        self, stream_id: str, at: float, measures: Measures, sign: int = 1, spare: bool = False
    ) -> None:
        for measure, label in measures:
            for period in (ALL_TIME, int(at // DAY) * DAY):
                self._amounts[period, stream_id, spare, str(measure), label] += sign

    def image_joined(self, stream_id: str, group: str, image: GroupImage) -> None:
        """Only for a policy that was calibrated by group."""
        self._images[stream_id, group].append(image)

    def case_changed(
        self,
        stream_id: str,
        group: str | None,
        case_id: str,
        created_at: float,
        before: Measures,
        now: Measures,
    ) -> None:
        change = _CaseChange(case_id, created_at, before, now)
        if group is None:
            self._count_alone(stream_id, change)
        else:
            self._cases[stream_id, group].append(change)

    def write(self, connection: Connection) -> None:
        # A group has a row only if its policy was calibrated by group.
        growing = self._growing_groups(connection)
        groups = self._lock_groups(connection)
        for key, changes in self._cases.items():
            if key not in groups:
                for change in changes:
                    self._count_alone(key[0], change)
        for key, group in groups.items():
            self.add(group.stream_id, group.first_at, group.counts_as(), -1, group.spare)
            if key in growing or not group.images:
                for image in self._images[key]:
                    group.add(image)
            for change in self._cases[key]:
                if change.id == group.case_id:
                    group.measures = change.now
            self.add(group.stream_id, group.first_at, group.counts_as(), 1, group.spare)
        _store_groups(connection, list(groups.values()), replace=True)
        add_amounts(connection, trials, self._amounts)

    def _count_alone(self, stream_id: str, change: _CaseChange) -> None:
        self.add(stream_id, change.at, change.before, -1)
        self.add(stream_id, change.at, change.now, 1)

    def _growing_groups(self, connection: Connection) -> set[GroupKey]:
        column = stream_groups.c
        newest = select(column.group_name).order_by(column.first_at.desc()).limit(GROWING_GROUPS)
        return {
            (stream_id, name)
            for stream_id in {stream_id for stream_id, _ in self._images}
            for name in connection.scalars(newest.where(column.stream_id == stream_id))
        }

    def _lock_groups(self, connection: Connection) -> dict[GroupKey, StoredGroup]:
        """In one order, so that replicas cannot deadlock."""
        new = [
            StoredGroup(*key, first_at=images[0].at, first_image=images[0].id)
            for key, images in sorted(self._images.items())
        ]
        _store_groups(connection, new, replace=False)
        keys = {*self._images, *self._cases}
        if not keys:
            return {}
        key = stream_groups.c.stream_id, stream_groups.c.group_name
        streams, names = (set(part) for part in zip(*keys, strict=True))
        query = select(stream_groups).where(key[0].in_(streams), key[1].in_(names))
        rows = connection.execute(query.order_by(*key).with_for_update())
        return {(row.stream_id, row.group_name): StoredGroup(*row) for row in rows}


def first_images(connection: Connection, stream_id: str, groups: Collection[str]) -> set[str]:
    """The ids of the images that began these groups."""
    query = select(stream_groups.c.first_image).where(
        stream_groups.c.stream_id == stream_id, stream_groups.c.group_name.in_(groups)
    )
    return set(connection.scalars(query))


def _store_groups(connection: Connection, groups: list[StoredGroup], *, replace: bool) -> None:
    """Without `replace`, a row that exists is only locked."""
    if groups:
        insert = insert_into(connection.dialect.name, stream_groups)
        columns = dict(insert.excluded) if replace else {"images": stream_groups.c.images}
        connection.execute(
            insert.on_conflict_do_update(
                index_elements=list(stream_groups.primary_key), set_=columns
            ),
            [vars(group) for group in groups],
        )
