"""Whether the monitor has seen that traffic is unlike a version's calibration images."""

import time

from sqlalchemy import Connection, select

from demur.bundles.bundle import Bundle
from demur.monitor.drift import DriftState
from demur.monitor.guard.state import NO_STATE, read_states
from demur.monitor.ledger.streams import read_streams
from demur.monitor.ledger.tables import streams
from demur.monitor.promises import broken_limits


def find_shift(connection: Connection, bundle: Bundle) -> tuple[str | None, float]:
    """The latest sign of it, if any; and when that was seen, or 0. Earlier images are no guide."""
    states = read_states(connection, bundle.name)
    current = [
        stream
        for stream in read_streams(connection, model=bundle.name).values()
        if stream.model.version == bundle.version
        and states.get((bundle.name, stream.part), NO_STATE).is_current(stream)
    ]
    signs: list[tuple[float, str | None]] = [(0, None)]
    signs += [
        (each.changed_at, "audits showed errors") for each in states.values() if each.changed_at
    ]
    doubted = {part for (_, part), each in states.items() if each.doubted_since(bundle.version)}
    if broken_limits(connection, [each for each in current if each.part not in doubted]):
        # No service has run since the verdict that broke it.
        signs.append((time.time(), "a promise is broken"))
    served = [each.id for each in current if each.policy_version in bundle.policy_versions.values()]
    for drift in connection.scalars(select(streams.c.drift).where(streams.c.id.in_(served))):
        for alarm in DriftState.model_validate(drift or {}).alarms:
            if alarm.cleared_at is None:
                signs.append((alarm.raised_at.timestamp(), "a drift alarm is raised"))
    since, sign = max(signs, key=lambda found: found[0])
    return sign, since
