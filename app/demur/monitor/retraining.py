"""What a retraining's certificate must allow for: a change of the images, and earlier attempts."""

import time
from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection, select

from demur.bundles.bundle import Bundle
from demur.core.errors import BundleError
from demur.core.retraining import Attempts
from demur.core.settings import Settings
from demur.models.version_record import Record, has_versions, open_version
from demur.models.versions import folder_of, user
from demur.monitor.drift import DriftState
from demur.monitor.guard.state import NO_STATE, read_states
from demur.monitor.ledger.streams import read_streams
from demur.monitor.ledger.tables import streams
from demur.monitor.promises import broken_limits
from demur.storage.database import Database
from demur.storage.events import read_events, record_event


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


RETRAINED = "retrain"


def read_attempts(database: Database, model: str, settings: Settings) -> Attempts:
    def record_another() -> None:
        with database.writing() as connection:
            record_event(connection, user(), RETRAINED, model)

    with database.reading() as connection:
        moments = [event.at for event in read_events(connection, model, [RETRAINED])]
    return Attempts(moments, _certified_at(folder_of(model, settings)), record_another)


def _certified_at(home: Path) -> dict[str, float]:
    first_promotions: dict[int, float] = {}
    for change in Record.read(home).history if has_versions(home) else ():
        if change.action == "promote":
            first_promotions.setdefault(change.version, change.at.timestamp())
    moments: dict[str, float] = {}
    for number, moment in first_promotions.items():
        with suppress(BundleError):
            policies = open_version(home, number).policies
            moments |= {name: moment for name, policy in policies.items() if policy.certified}
    return moments
