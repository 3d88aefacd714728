"""The part of a model's traffic that may certify a promise.

The answered cases are no random sample, since wrong ones may have waited longer or been deleted. So
nothing that became of a case decides whether it is in. A quarter of the cases are scouts, chosen by
a hash. They alone set the limits of the sample, in time and in lottery number, as far as all of
them have verdicts. Every other case within those limits is in, and one whose truth is not known
counts against the promise.
"""

import hashlib
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection, Row, case, func, select

from demur.core.retraining import SCOUTS
from demur.monitor.ledger.entries import Result
from demur.monitor.ledger.groups import chance_of_lowest, group_sizes, images_since, smallest_group
from demur.monitor.ledger.tables import KEPT_APART, ledger, streams

# The share of a model's traffic that is kept apart never exceeds this.
MOST_KEPT_APART = 0.5
# More would hardly tighten a bound, and this many are quick to read.
MOST_CERTIFYING = 20_000
# The guard audits more when it expects errors, so those further audits are in no fair sample.
_CHANCE = case(
    (ledger.c.guard.in_(["normal", "checking"]), ledger.c.sample_rate), else_=ledger.c.audit_rate
)
_COLUMNS = (
    *ledger.c["case_id", "group_name", "at", "lottery", "state", "result"],
    case((ledger.c.reasons.contains("uncertified"), 1.0), else_=_CHANCE).label("chance"),
)


@dataclass(frozen=True, slots=True)
class Drawn:
    """An image that the lottery picked. In a named group, it stands for the group."""

    # None if the case has been deleted.
    case_id: str | None
    group: str | None
    at: float
    lottery: float
    is_open: bool
    result: Result | None
    is_scout: bool

    @classmethod
    def of(cls, row: Row[*tuple[Any, ...]]) -> "Drawn":
        case_id, group, at, lottery, state, result, _ = row
        is_scout = case_id is not None and lot_of(case_id, group) < SCOUTS
        return cls(case_id, group, at, lottery, state == "open", result, is_scout)

    @property
    def is_known(self) -> bool:
        """Whether it has a verdict that may confirm a promise."""
        return self.result in ("right", "wrong")


@dataclass(frozen=True)
class FairSample:
    inside: list[Drawn]
    # Those past the limits, which answering the open ones would bring in.
    outside: list[Drawn]
    # The least chance that an image, or a group, had of being drawn.
    chance: float
    # It has no earlier images, since retention has removed cases or the caller did not want them.
    start: float

    @property
    def lost(self) -> int:
        """How many were deleted without a verdict that confirmed the model."""
        return sum(drawn.case_id is None and drawn.result != "right" for drawn in self.inside)


def lot_of(case_id: str, group: str | None) -> float:
    """From 0 to 1, and always the same. It decides what a case is used for."""
    key = f"group {group}" if group else f"case {case_id}"
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) / 2**64


def kept_apart_sample(connection: Connection, model: str, since: float) -> FairSample:
    """Of the cases that never train a model. The times of a hold weigh more."""
    start = _start(connection, model, since)
    query = select(*_COLUMNS).where(KEPT_APART, ledger.c.model == model, ledger.c.at > start)
    rows = connection.execute(query.order_by(ledger.c.lottery).limit(MOST_CERTIFYING)).all()
    ceiling = rows[-1].lottery if len(rows) == MOST_CERTIFYING else MOST_KEPT_APART
    chance = min([ceiling, *(row.chance for row in rows)])
    drawn = [Drawn.of(row) for row in rows]
    if any(image.group for image in drawn):
        drawn, chance = _by_group(connection, model, start, drawn, chance)
    return FairSample(*split_at_limits(drawn), chance, start)


def even_sample(connection: Connection, model: str, since: float) -> FairSample:
    """Of all cases, thinned so that every image, or every group, had the same chance."""
    start = _start(connection, model, since)
    ours = select(*_COLUMNS).where(ledger.c.model == model, ledger.c.at > start)
    rows = connection.execute(ours.where(ledger.c.state.not_in(["unseen", "labelled"]))).all()
    if rows and len(rows) == images_since(connection, model, start):
        chance = 1.0
    else:
        chance = min((row.chance for row in rows if row.lottery < row.chance), default=0)
        rows = [row for row in rows if row.lottery < min(chance, row.chance)]
    drawn = [Drawn.of(row) for row in rows]
    # If every image was drawn, so was every group.
    if chance < 1 and any(image.group for image in drawn):
        drawn, chance = _by_group(connection, model, start, drawn, chance)
    return FairSample(*split_at_limits(drawn), chance, start)


def split_at_limits(drawn: Sequence[Drawn]) -> tuple[list[Drawn], list[Drawn]]:
    """Those within the limits that the scouts set, and those past them."""
    scouts = sorted((each for each in drawn if each.is_scout), key=lambda scout: scout.at)
    if not any(scout.is_open for scout in scouts):
        return list(drawn), []
    end, highest = _limits(scouts)
    inside, outside = list[Drawn](), list[Drawn]()
    for each in drawn:
        is_inside = each.at <= end and each.lottery <= highest
        (inside if is_inside else outside).append(each)
    return inside, outside


def _limits(scouts: Sequence[Drawn]) -> tuple[float, float]:
    """The last moment and the highest number that take in the most scouts, and no open one."""
    # The numbers taken in so far, negated so that the heap gives the highest.
    numbers: list[float] = []
    lowest_open, most, best = 1.0, 0, (0.0, 0.0)
    for scout in scouts:
        if scout.is_open:
            lowest_open = min(lowest_open, scout.lottery)
            while numbers and -numbers[0] >= lowest_open:
                heapq.heappop(numbers)
        elif scout.lottery < lowest_open:
            heapq.heappush(numbers, -scout.lottery)
        if len(numbers) > most:
            most, best = len(numbers), (scout.at, -numbers[0])
    return best


def _start(connection: Connection, model: str, since: float) -> float:
    # Retention removes only answered cases, so what is left from before it is not random.
    purged = select(func.max(streams.c.purged_until)).where(streams.c.model == model)
    return max(since, connection.scalar(purged) or 0)


def _by_group(
    connection: Connection, model: str, start: float, images: list[Drawn], rate: float
) -> tuple[list[Drawn], float]:
    """One image of each group, for a share of the groups that is drawn whatever their sizes.

    That share, which is also returned, is the chance that the smallest group has any image drawn.
    """
    lowest: dict[str, Drawn] = {}
    for image in sorted(images, key=lambda image: image.lottery):
        if image.group:
            lowest.setdefault(image.group, image)
    sizes = group_sizes(connection, model, start, list(lowest))
    alone = [image for image in images if not image.group]
    # Finding the smallest group reads them all, which is needless once one of one image is known.
    has_single = min(sizes.values()) == 1 or any(image.case_id for image in alone)
    chance = chance_of_lowest(rate, 1 if has_single else smallest_group(connection, model, start))
    units = alone + [
        replace(image, lottery=chance_of_lowest(image.lottery, sizes[name]))
        for name, image in lowest.items()
    ]
    return [unit for unit in units if unit.lottery < chance], chance
