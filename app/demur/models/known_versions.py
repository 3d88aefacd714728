"""What the database knows of the models: each change, and whether versions have gone missing.

Missing versions would bring back an earlier policy.
"""

import uuid

from sqlalchemy import Column, Connection, Double, Integer, Table, delete, select, update

from demur.bundles.bundle import Bundle
from demur.core.errors import BundleError, NotFoundError
from demur.core.settings import Settings
from demur.models.discovery import find_folders, versions_folder
from demur.models.version_record import Lineage, Record, lineage_of
from demur.storage.database import insert_into
from demur.storage.events import DEMUR, Event, latest_event, record_event, store_events
from demur.storage.schema import Id, metadata

VERSION_CHANGED, SERVED = "model.changed", "model.served"

known_versions = Table(
    "known_versions",
    metadata,
    Column("model", Id, primary_key=True),
    Column("began_at", Double, nullable=False),
    Column("changes", Integer, nullable=False),
)


def remember(connection: Connection, name: str, record: Record) -> None:
    """Note how far the name's history has come, and log the changes that are new.

    A version can be changed while there is no database, so this is how the log learns of it.
    """
    first = {"model": name, "began_at": record.lineage.began_at, "changes": 0}
    insert = insert_into(connection.dialect.name, known_versions).on_conflict_do_nothing()
    connection.execute(insert, first)
    query = select(known_versions.c.changes).filter_by(model=name).with_for_update()
    known = connection.execute(query).scalar_one()
    new = [
        Event(
            change.by,
            VERSION_CHANGED,
            name,
            {"change": change.action, "version": change.version, "summary": change.describe()},
            # A restored database may have taken this event over already.
            id=uuid.uuid5(uuid.NAMESPACE_URL, f"{name} {number} {change.at.timestamp()}").hex,
            at=change.at.timestamp(),
        )
        for number, change in enumerate(record.history[known:], known)
    ]
    if new:
        store_events(connection, new)
        this = update(known_versions).filter_by(model=name)
        connection.execute(this.values(changes=len(record.history)))


def log_served(connection: Connection, bundle: Bundle, audit_rate: float) -> None:
    """Log what answers under a name, unless the log says so already."""
    policies = {
        name: {"version": bundle.policy_versions[name], "description": policy.describe()}
        for name, policy in bundle.policies.items()
    }
    details = {
        "version": bundle.version,
        "default_policy": bundle.default_policy,
        "policies": policies,
        "audit_rate": audit_rate,
    }
    latest = latest_event(connection, SERVED, bundle.name)
    if latest is None or latest.details != details:
        record_event(connection, DEMUR, SERVED, bundle.name, details)


def forget(connection: Connection, name: str) -> None:
    if not connection.execute(delete(known_versions).filter_by(model=name)).rowcount:
        raise NotFoundError(f"The database knows of no versions of '{name}'.", code="no_versions")


def require_known(connection: Connection, settings: Settings) -> None:
    """Raise unless the store has every change of version that was served with this database."""
    folders = find_folders(settings)
    for name, began_at, changes in connection.execute(select(known_versions)):
        try:
            found = lineage_of(folders[name]) if name in folders else None
        except BundleError:
            continue  # A damaged record is reported where the model is opened, and serves nothing.
        if not Lineage(began_at, changes).is_continued_by(found):
            raise BundleError(
                f"The database knows of versions of '{name}' that {versions_folder(settings)} "
                "lacks. Mount that folder, name it in DEMUR_VERSIONS_DIR, or restore a backup. "
                f"If they are gone on purpose, run: demur models forget {name}",
                code="versions_missing",
            )
