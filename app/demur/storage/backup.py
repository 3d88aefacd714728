"""The whole database as one SQLite file, taken from either database and restored into either."""

import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from sqlalchemy import Connection, NullPool, create_engine, exc, func, insert, select, text

from demur.core.errors import OptionError, StorageError
from demur.core.files import draft_folder
from demur.storage.backup_files import file_names, read_file, write_files
from demur.storage.checksums import damaged_parts, write_checksums
from demur.storage.database import VERSION_TABLE, Database
from demur.storage.migrations import upgrade
from demur.storage.schema import all_tables

ROWS_AT_ONCE = 1_000
# An image or a receipt may take 50 MB or more, and a mask a few.
FEWER_AT_ONCE = {
    **dict.fromkeys(("originals", "receipts", "attachments", "kept_images"), 4),
    **dict.fromkeys(("ledger", "shadow_answers"), 100),
}
PARTS_NAMED = 20

# Told the rows copied so far, and of how many.
Progress = Callable[[int, int], None]
# Given the names of a backup's files, and a function that reads one.
PlaceFiles = Callable[[Sequence[str], Callable[[str], Iterator[bytes]]], object]


def back_up(
    database: Database,
    file: Path,
    progress: Progress,
    files: Iterable[tuple[str, bytes | Path]] = (),
) -> int:
    """Copy one moment of a database that may be in use, and then `files` by their names.

    Returns the number of cases.
    """
    if file.exists():
        raise OptionError(f"{file} exists already.")
    with draft_folder(file.parent) as folder:
        draft = folder / file.name
        draft.touch(mode=0o600)
        with database.reading() as source, _opened(draft, "rw", f"Cannot write {file}") as target:
            upgrade(target)
            cases = _copy(source, target, progress)
            write_files(target, files)
            write_checksums(target)
        draft.replace(file)
    return cases


def restore(
    file: Path,
    database: Database,
    progress: Progress,
    place_files: PlaceFiles | None = None,
    *,
    allow_damage: bool = False,
) -> tuple[int, list[str]]:
    """Fill an empty database, wholly or not at all. The backup is only read.

    Returns the number of cases, and the parts that were restored although they are damaged.
    """
    if not file.is_file():
        raise OptionError(f"There is no file {file}.")
    failure = f"Cannot restore {file}"
    with database.writing() as target, _opened(file, "ro", failure) as source:
        if any(_counts(target).values()):
            raise OptionError(f"The database {database.name} is not empty; restore into a new one.")
        if (verdict := source.scalar(text("PRAGMA quick_check(1)"))) != "ok":
            raise OptionError(f"{file} is damaged: {' '.join(verdict.split())}.")
        revision = text(f"SELECT version_num FROM {VERSION_TABLE}")
        is_current = source.scalar(revision) == target.scalar(revision)
        if (damaged := damaged_parts(source)) and not allow_damage:
            more = f" and {len(damaged) - PARTS_NAMED:,} more" if damaged[PARTS_NAMED:] else ""
            raise OptionError(
                f"{file} is damaged in {', '.join(damaged[:PARTS_NAMED])}{more}. "
                "Use another backup, or restore this one as it is with --allow-damage."
            )
        if place_files:
            place_files(file_names(source), partial(read_file, source))
        if is_current:
            return _copy(source, target, progress), damaged
        with _migrated_copy(file, failure) as migrated:
            return _copy(migrated, target, progress), damaged


@contextmanager
def _migrated_copy(file: Path, failure: str) -> Iterator[Connection]:
    """A temporary copy of an older backup, brought up to today's schema."""
    with draft_folder(Path(tempfile.gettempdir())) as folder:
        try:
            copy = shutil.copyfile(file, folder / "backup")
        except OSError as error:
            raise OptionError(
                f"{failure}: it has an older schema, and cannot be copied to {folder.parent} to be "
                f"migrated ({error.strerror}). Set TMPDIR to a folder with room."
            ) from error
        with _opened(copy, "rw", failure) as connection:
            try:
                upgrade(connection)
            except StorageError as error:
                raise OptionError(f"{failure}: {error}") from error
            yield connection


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
        step = FEWER_AT_ONCE.get(table.name, ROWS_AT_ONCE)
        with source.execute(select(table).execution_options(yield_per=step)) as result:
            for rows in result.mappings().partitions():
                target.execute(insert(table), [dict(row) for row in rows])
                done += len(rows)
                progress(done, sum(counts.values()))
    return counts["review_cases"]
