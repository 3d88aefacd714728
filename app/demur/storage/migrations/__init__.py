"""Alembic's scripts. A released one never changes; a new schema is a new file in `versions/`."""

from functools import cache
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, func, select

from demur.core.errors import StorageError
from demur.storage.database import VERSION_TABLE

FOLDER = Path(__file__).parent
MIGRATION_LOCK = int.from_bytes(b"demur")


def upgrade(connection: Connection) -> None:
    """Bring the schema up to date, within the caller's write transaction."""
    if connection.dialect.name == "postgresql":
        # Replicas that start together take turns. On SQLite the transaction is the lock.
        connection.execute(select(func.pg_advisory_xact_lock(MIGRATION_LOCK)))
    known = _revisions()
    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    found = context.get_current_revision()
    if found is not None and found not in known:
        raise StorageError(f"The database has schema {found}, from a newer Demur; upgrade Demur.")
    if found != known[0]:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(FOLDER).replace("%", "%%"))
        command.upgrade(config, "head")


@cache
def _revisions() -> list[str]:
    """Those that this release knows, the newest first."""
    return [script.revision for script in ScriptDirectory(FOLDER).walk_revisions()]
