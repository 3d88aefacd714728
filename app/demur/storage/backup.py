"""The whole database as one SQLite file, taken from either database and restored into either."""

import secrets
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, NullPool, create_engine, exc, func, insert, select, text

from demur.errors import OptionError
from demur.storage.database import Database
from demur.storage.migrations import VERSION_TABLE, upgrade
from demur.storage.schema import all_tables

ROWS_AT_ONCE = 1_000
# Each may be 50 MB.
IMAGES_AT_ONCE = 4

# Told the rows copied so far, and of how many.
Progress = Callable[[int, int], None]


def back_up(database: Database, file: Path, progress: Progress) -> int:
    """Copy one moment of a database that may be in use, and return the number of cases."""
    if file.exists():
        raise OptionError(f"{file} exists already.")
    draft = file.with_name(f".{file.name}.{secrets.token_hex(4)}.part")
    draft.touch(mode=0o600)
    try:
        with database.reading() as source, _opened(draft, "rw", f"Cannot write {file}") as target:
            upgrade(target)
            cases = _copy(source, target, progress)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    return cases


def restore(file: Path, database: Database, progress: Progress) -> int:
    """Fill an empty database, wholly or not at all, and return the number of cases."""
    if not file.is_file():
        raise OptionError(f"There is no file {file}.")
    with database.writing() as target, _opened(file, "ro", f"Cannot restore {file}") as source:
        if (verdict := source.scalar(text("PRAGMA quick_check(1)"))) != "ok":
            raise OptionError(f"{file} is damaged: {' '.join(verdict.split())}.")
        revision = text(f"SELECT version_num FROM {VERSION_TABLE}")
        if source.scalar(revision) != target.scalar(revision):
            raise OptionError(f"{file} has another schema; restore it with the Demur that made it.")
        if any(_counts(target).values()):
            raise OptionError(f"The database {database.name} is not empty; restore into a new one.")
        return _copy(source, target, progress)


@contextmanager
def _opened(file: Path, mode: str, failure: str) -> Iterator[Connection]:
    """With no write-ahead log, so that a backup is one file that needs no writing to read."""
    address = f"{file.resolve().as_uri()}?mode={mode}"
    engine = create_engine(
        "sqlite://",
        creator=lambda: sqlite3.connect(address, uri=True),
        poolclass=NullPool,
        hide_parameters=True,
    )
    try:
        with engine.begin() as connection:
            yield connection
    except exc.DBAPIError as error:
        raise OptionError(f"{failure}: {' '.join(str(error.orig).split())}.") from error


def _counts(connection: Connection) -> dict[str, int]:
    return {
        table.name: connection.execute(select(func.count()).select_from(table)).scalar_one()
        for table in all_tables()
    }


def _copy(source: Connection, target: Connection, progress: Progress) -> int:
    counts, done = _counts(source), 0
    for table in all_tables():
        step = IMAGES_AT_ONCE if table.name == "originals" else ROWS_AT_ONCE
        with source.execute(select(table).execution_options(yield_per=step)) as result:
            for rows in result.mappings().partitions():
                target.execute(insert(table), [dict(row) for row in rows])
                done += len(rows)
                progress(done, sum(counts.values()))
    return counts["cases"]
