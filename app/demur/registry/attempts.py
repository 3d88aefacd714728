"""Counting a model's retrainings, since trying until one passes would make a lucky pass likely."""

from contextlib import suppress
from pathlib import Path

from demur.bundles.versions import Record, has_versions, open_version
from demur.errors import BundleError
from demur.ledger.events import read_events, record_event
from demur.registry.versions import folder_of, user
from demur.schemas.learning import Attempts
from demur.settings import Settings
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
    moments = {}
    for number, moment in first_promotions.items():
        with suppress(BundleError):
            policies = open_version(home, number).policies
            moments |= {name: moment for name, policy in policies.items() if policy.certified}
    return moments
