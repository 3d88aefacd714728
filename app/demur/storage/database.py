"""One way to reach SQLite or PostgreSQL, with every failure as a `StorageError`."""

import functools
import math
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    Executable,
    Table,
    create_engine,
    event,
    exc,
    make_url,
    text,
)
from sqlalchemy.dialects import postgresql, sqlite

from demur.core.errors import OptionError, StorageError
from demur.core.settings import Settings
from demur.storage.deadlines import TOO_SLOW, require_time_left, within
from demur.storage.schema import all_tables

FILE_NAME = "demur.sqlite3"
# How long work that has no deadline waits for SQLite's lock.
PATIENCE_SECONDS = 15
SCRUB_SECONDS = 2
# A file of this size is rewritten in about a second, during which nothing else can be written.
QUICKLY_REWRITTEN = 100 * 2**20
VERSION_TABLE = "demur_schema"
SCHEMA_CHANGED = "schema_changed"
LARGE_TRANSFER = 8 * 2**20
POSTGRES_SCHEMES = ("postgres", "postgresql", "postgresql+psycopg")
# A server that has vanished becomes an error in seconds, not after TCP's quarter of an hour.
POSTGRES_DEFAULTS = {
    "connect_timeout": "5",
    "tcp_user_timeout": "15000",
    "keepalives_idle": "10",
    "application_name": "demur",
    "client_encoding": "utf8",
}
_REVISION = text(f"SELECT version_num FROM {VERSION_TABLE}")
_SET_TIMEOUTS = text(
    "SELECT set_config('statement_timeout', :milliseconds, true), "
    "set_config('idle_in_transaction_session_timeout', :milliseconds, true)"
)


def database_url(settings: Settings) -> URL:
    if settings.database is None:
        return URL.create("sqlite", database=str(settings.data_folder / FILE_NAME))
    with suppress(exc.ArgumentError, ValueError):
        url = make_url(settings.database.get_secret_value())
        if url.drivername in POSTGRES_SCHEMES:
            query = POSTGRES_DEFAULTS | dict(url.query)
            return url.set(drivername="postgresql+psycopg", query=query)
        if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
            return url
    raise OptionError(
        "Invalid database (DEMUR_DATABASE): expected postgresql://USER:PASSWORD@HOST/NAME "
        "or sqlite:///FILE."
    )


def insert_into(dialect: str, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that can take ON CONFLICT."""
    return sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)


def close_if_large(connection: Connection, transferred: int) -> None:
    """Keep the connection out of the pool after a transaction that moved many bytes.

    PostgreSQL's driver never shrinks the buffers of a connection.
    """
    if transferred > LARGE_TRANSFER and connection.dialect.name == "postgresql":
        connection.detach()


class Database:
    """Makes no connection and no file until it is used."""

    def __init__(self, settings: Settings) -> None:
        url = database_url(settings)
        self.file = Path(str(url.database)) if url.drivername == "sqlite" else None
        self.name = str(self.file or url.set(query={}))
        if self.file:
            self.engine = _sqlite_engine(url)
        else:
            from demur.storage import postgres  # psycopg is slow to import

            self.engine = postgres.open_engine(url)
        # SQLite's own wait for its one writer polls, and can starve a thread.
        self._write_lock = threading.Lock()
        # Set by any write that fails, and cleared by `check_writable`.
        self.write_failed = False
        # Set by whoever deletes names, and cleared by `overwrite_deleted`.
        self.holds_deleted = False
        # That of the schema, once `prepare` has made it this release's.
        self._revision: str | None = None

    @property
    def exists(self) -> bool:
        return self.file is None or self.file.exists()

    def prepare(self) -> None:
        """Create the database or bring it up to date. Several processes may do so at once."""
        from demur.storage.migrations import upgrade  # Alembic is slow to import

        self._revision = None
        try:
            if self.file:
                self.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                if not self.file.exists():
                    self.file.touch(mode=0o600)
            with self.writing() as connection:
                upgrade(connection)
                revision = connection.scalar(_REVISION)
            self._revision = revision
        except (OSError, StorageError) as error:
            reason = logged_reason(error)
            raise StorageError(f"Cannot use the database {self.name}: {reason}.") from error

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A transaction whose statements all see the database as it was at one moment."""
        with _as_storage_error(), self.engine.connect() as connection:
            if self.file:
                _wait_for_locks(connection, _patience())
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
                _pass_deadline_on(connection)
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """A transaction that is on disk once the block ends, or undone if its deadline passed."""
        try:
            with _as_storage_error():
                if self.file:
                    with self._only_writer(), self.engine.begin() as connection:
                        _wait_for_locks(connection, _patience())
                        connection.exec_driver_sql("BEGIN IMMEDIATE")
                        self.require_own_schema(connection)
                        yield connection
                        require_time_left()
                else:
                    with self.engine.begin() as connection:
                        _pass_deadline_on(connection)
                        yield connection
                        # Only now can no migration change the tables that were written.
                        self.require_own_schema(connection)
                        _pass_deadline_on(connection)
        except StorageError:
            self.write_failed = True
            raise

    def require_own_schema(self, connection: Connection) -> None:
        """A replica that is older than the schema would count and decide by outdated rules."""
        if self._revision is not None and connection.scalar(_REVISION) != self._revision:
            message = "A newer Demur has migrated the database; upgrade this one."
            raise StorageError(message, code=SCHEMA_CHANGED)

    def scrub(self) -> bool:
        """After a deletion, drop the copies that SQLite's write-ahead log still holds.

        The deletion stands in any case, so this only returns False if the database is busy or full.
        """
        return self._maintain("PRAGMA wal_checkpoint(TRUNCATE)")

    def overwrite_deleted(self) -> bool:
        """Return whether the files are now sure to hold nothing that was deleted.

        SQLite overwrites a deleted row, but not the copy that it may have left when it moved that
        row to another page. Only rewriting the file does, which is done here if it is small.
        """
        if not self.file:
            return False
        self.holds_deleted = False
        is_small = self.file.stat().st_size <= QUICKLY_REWRITTEN
        is_rewritten = not is_small or self._maintain("VACUUM")
        is_done = self.scrub() and is_rewritten
        self.holds_deleted |= not is_done
        return is_done and is_small

    def compact(self) -> None:
        """Rewrite the whole database. Nothing else can write to it meanwhile."""
        # PostgreSQL's statistics hold samples of each column.
        rewrite = [f"VACUUM (FULL, ANALYZE) {table.name}" for table in all_tables()]
        with _as_storage_error(), self.engine.connect() as connection:
            if self.file:
                _wait_for_locks(connection, PATIENCE_SECONDS)
            else:
                connection.execution_options(isolation_level="AUTOCOMMIT")
            for statement in ["VACUUM"] if self.file else [*rewrite, "VACUUM FULL pg_statistic"]:
                connection.exec_driver_sql(statement)
        if self.file and not self.scrub():
            raise StorageError("The database is being read, so its log still holds old pages.")

    def _maintain(self, statement: str) -> bool:
        if not self.file:
            return False
        with (
            suppress(StorageError, exc.DBAPIError),
            within(SCRUB_SECONDS),
            self._only_writer(),
            self.engine.connect() as connection,
        ):
            # A long export would otherwise hold up every write while this waits for it.
            _wait_for_locks(connection, 0.2)
            result = connection.exec_driver_sql(statement)
            # A checkpoint's first value says whether it was blocked.
            return not (result.returns_rows and result.scalar())
        return False

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def _only_writer(self) -> Iterator[None]:
        if not self._write_lock.acquire(timeout=_patience()):
            raise StorageError(TOO_SLOW)
        try:
            yield
        finally:
            self._write_lock.release()


def _patience() -> float:
    return require_time_left() or PATIENCE_SECONDS


def _wait_for_locks(connection: Connection, seconds: float) -> None:
    connection.exec_driver_sql(f"PRAGMA busy_timeout = {round(seconds * 1000)}")


def _pass_deadline_on(connection: Connection) -> None:
    """Have PostgreSQL end this transaction at the deadline too.

    It then leaves no query waiting for a lock, and a server that wakes up late rolls back
    without reading a COMMIT that its caller has given up on.
    """
    left = require_time_left()
    if left is not None:
        connection.execute(_SET_TIMEOUTS, {"milliseconds": str(math.ceil(left * 1000))})


def _sqlite_engine(url: URL) -> Engine:
    # With no isolation level, Python's driver leaves BEGIN to `reading` and `writing`.
    options = {"isolation_level": None}
    engine = create_engine(url, connect_args=options, hide_parameters=True, pool_use_lifo=True)
    event.listen(engine, "connect", _configure_sqlite)
    return engine


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    deadline = time.monotonic() + _patience()
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            # The first switch to WAL fails at once, without waiting, if another process races it.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
    for pragma in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
        connection.execute(f"PRAGMA {pragma}")


@contextmanager
def _as_storage_error() -> Iterator[None]:
    try:
        yield
    except (exc.DBAPIError, exc.TimeoutError) as error:
        # The driver's words can name hosts and users, so they stay in the cause, for the log.
        full = "is full" in str(error) or "No space left" in str(error)
        trouble = "The database's disk is full" if full else "The database is not available"
        raise StorageError(f"{trouble}; try again later.") from error


def logged_reason(error: BaseException) -> str:
    """The first line of what the driver or the system said. It may name hosts and users."""
    error = error.__cause__ if isinstance(error, StorageError) and error.__cause__ else error
    cause = getattr(error, "orig", None) or getattr(error, "strerror", None) or error
    return str(cause).partition("\n")[0].rstrip(".")


def add_amounts(
    connection: Connection, table: Table, amounts: Mapping[Any, int], **columns: Any
) -> None:
    """Add to a table of running counts, which has a primary key and an `amount`.

    Rows go in order, so that replicas cannot deadlock.
    """
    names = [column.name for column in table.primary_key]
    rows = [
        dict(zip(names, key, strict=True), amount=amount, **columns)
        for key, amount in sorted(amounts.items())
        if amount
    ]
    if rows:
        connection.execute(_addition(connection.dialect.name, table), rows)


@functools.cache
def _addition(dialect: str, table: Table) -> Executable:
    insert = insert_into(dialect, table)
    replaced = {
        column.name: insert.excluded[column.name] for column in table.c if not column.primary_key
    }
    return insert.on_conflict_do_update(
        index_elements=list(table.primary_key),
        set_={**replaced, "amount": table.c.amount + insert.excluded.amount},
    )
