"""Noticing that a model's versions have gone missing, which would bring back an earlier policy."""

from collections.abc import Mapping

from sqlalchemy import Column, Connection, Double, Integer, Table, delete, select

from demur.core.errors import BundleError, NotFoundError
from demur.core.settings import Settings
from demur.models.discovery import find_folders, versions_folder
from demur.models.version_record import Lineage, lineage_of
from demur.storage.database import insert_into
from demur.storage.schema import Id, metadata

known_versions = Table(
    "known_versions",
    metadata,
    Column("model", Id, primary_key=True),
    Column("began_at", Double, nullable=False),
    Column("changes", Integer, nullable=False),
)


def remember(connection: Connection, lineages: Mapping[str, Lineage]) -> None:
    insert = insert_into(connection.dialect.name, known_versions)
    newer = insert.on_conflict_do_update(
        index_elements=["model"],
        set_={"changes": insert.excluded.changes},
        where=known_versions.c.changes < insert.excluded.changes,
    )
    rows = [{"model": name, **vars(lineage)} for name, lineage in sorted(lineages.items())]
    connection.execute(newer, rows)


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
