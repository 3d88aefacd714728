"""The banner that every page shows for a held model, however many of its parts are held."""

import time
from dataclasses import dataclass
from itertools import groupby

from demur.core.tags import describe_tags
from demur.monitor.guard.guards import Guards
from demur.monitor.ledger.counts import DAY
from demur.monitor.schemas import Hold

PARTS_NAMED = 3


@dataclass(frozen=True)
class HoldNotice:
    model: str
    holds: list[Hold]
    # Whether no image of the model is answered alone, whatever its tags.
    is_whole: bool

    @property
    def ends_by_itself(self) -> bool:
        """For at least one part."""
        return any(hold.ends_by_itself for hold in self.holds)

    @property
    def needs_a_person(self) -> bool:
        return not all(hold.ends_by_itself for hold in self.holds)

    @property
    def parts(self) -> str:
        return some_of([describe_tags(hold.tags) or "images with no tags" for hold in self.holds])


def some_of(names: list[str]) -> str:
    others = len(names) - PARTS_NAMED
    return "; ".join(names[:PARTS_NAMED]) + (f"; and {others} more" if others > 0 else "")


def _is_news(hold: Hold) -> bool:
    """A mistyped tag never earns a threshold, and must not leave a banner for ever."""
    return hold.cause != "new_tag" or time.time() - hold.at.timestamp() < DAY


def hold_notices(guards: Guards, limit: str) -> list[HoldNotice]:
    notices = []
    in_order = [
        hold for _, hold in sorted(guards.holds.items()) if _is_news(hold) and hold.concerns(limit)
    ]
    for model, found in groupby(in_order, key=lambda hold: hold.model):
        holds = list(found)
        first, has_parts = holds[0], any(guards.parts_of(model))
        is_whole = not first.tags and (first.cause == "request" or not has_parts)
        notices.append(HoldNotice(model, [first] if is_whole else holds, is_whole))
    return notices
