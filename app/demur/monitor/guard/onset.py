"""When a model's trouble probably began.

A hold dates the trouble from the earliest moment at which the audits make a rise in errors at least
a twentieth as likely as at the likeliest one, or from a drift alarm if that is earlier.
"""

import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from sqlalchemy import Connection, func, select

from demur.monitor.drift import DriftState
from demur.monitor.ledger.streams import Stream
from demur.monitor.ledger.tables import CHECKED, ledger, streams

MOST_AUDITS = 5_000
# Audits are weighed as a sign that errors come at this many times the promised odds.
ODDS_RATIO = 4
# For a policy that promises no error rate.
USUAL_ERROR = 0.02
# The trouble may have begun at any moment that is at least a twentieth as likely as the likeliest.
MARGIN = math.log(20)


def find_onset(connection: Connection, suspects: Sequence[Stream]) -> datetime:
    """By the audits and any drift alarm of those streams. It errs on the early side."""
    stream_ids = [stream.id for stream in suspects]
    query = (
        select(ledger.c.at, ledger.c.result == "wrong")
        .where(CHECKED, ledger.c.stream_id.in_(stream_ids), ~ledger.c.referred, ~ledger.c.held)
        .where(ledger.c.result.in_(["right", "wrong"]))
        .order_by(ledger.c.at.desc())
    )
    audits = [(at, wrong) for at, wrong in connection.execute(query.limit(MOST_AUDITS))][::-1]
    limits = [target.max for stream in suspects for target in stream.targets]
    onset = last_good_moment(audits, min(limits, default=USUAL_ERROR))
    if onset is None:
        onset = _first_answer(connection, suspects)
    for drift in connection.scalars(select(streams.c.drift).where(streams.c.id.in_(stream_ids))):
        for alarm in DriftState.model_validate(drift or {}).alarms:
            if alarm.cleared_at is None:
                onset = min(onset, alarm.raised_at.timestamp())
    return datetime.fromtimestamp(onset, UTC)


def last_good_moment(audits: Sequence[tuple[float, bool]], limit: float) -> float | None:
    """The time of the last audit before the change, or None if that may precede them all.

    `audits` has each one's time and whether it was wrong, in order. The running sum of their
    log-likelihood ratios is lowest at the likeliest moment of the change (Page's estimate).
    """
    if_right = -math.log1p(limit * (ODDS_RATIO - 1))
    sums = [0.0]
    for _, wrong in audits:
        sums.append(sums[-1] + if_right + (math.log(ODDS_RATIO) if wrong else 0))
    plausible = min(sums) + MARGIN
    good = next(count for count, total in enumerate(sums) if total <= plausible)
    return audits[good - 1][0] if good else None


def _first_answer(connection: Connection, suspects: Sequence[Stream]) -> float:
    if not suspects:
        return time.time()
    since = min(stream.since for stream in suspects)
    ours = (ledger.c.model == suspects[0].model.name) & (ledger.c.at >= since)
    # A time in a reply is rounded to a microsecond, which must not leave this answer out.
    return math.floor(connection.scalar(select(func.min(ledger.c.at)).where(ours)) or time.time())
