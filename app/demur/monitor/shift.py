"""Whether the monitor has seen that traffic is unlike a version's calibration images."""

import time

from sqlalchemy import Connection, select

from demur.bundles.bundle import Bundle
from demur.monitor.drift import DriftState
from demur.monitor.promises import RECENT_DAYS, promises, read_samples
from demur.monitor.streams import Stream
from demur.monitor.tables import streams
from demur.monitor.tallies import DAY


def find_shift(connection: Connection, bundle: Bundle) -> tuple[str | None, float]:
    """The sign of it, if any; and when the latest alarm that is still raised began, or 0."""
    recent = (int(time.time() // DAY) - RECENT_DAYS + 1) * DAY
    sign, since = None, 0.0
    for row in connection.execute(select(streams).where(streams.c.model == bundle.name)).all():
        stream = Stream.stored(row.description)
        if stream.policy_version not in bundle.policy_versions.values():
            continue
        samples = read_samples(connection, [row.id], recent, recent)[row.id]
        if any(promise.status == "broken" for promise in promises(stream, samples)):
            sign = f"the promise of '{stream.policy}' is broken"
        for alarm in DriftState.model_validate(row.drift or {}).alarms:
            if alarm.cleared_at is None:
                sign, since = "a drift alarm is raised", max(since, alarm.raised_at.timestamp())
    return sign, since
