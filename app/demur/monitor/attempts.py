"""Counting a model's retrainings, since trying until one passes would make a lucky pass likely."""

from contextlib import suppress
from pathlib import Path

from demur.core.errors import BundleError
from demur.core.retraining import Attempts
from demur.core.settings import Settings
from demur.models.version_record import Record, has_versions, open_version
from demur.models.versions import folder_of, user
from demur.monitor.ledger.events import read_events, record_event
from demur.storage.database import Database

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
