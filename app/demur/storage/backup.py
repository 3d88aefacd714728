"""The whole database as one SQLite file, taken from either database and restored into either."""

import hashlib
import io
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

from sqlalchemy import (
    Column,
    Connection,
    Integer,
    LargeBinary,
    MetaData,
    NullPool,
    Table,
    Text,
    create_engine,
    exc,
    func,
    insert,
    inspect,
    select,
    text,
)

from demur.core.errors import OptionError, StorageError
from demur.core.files import draft_folder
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

# A file is stored in pieces, since SQLite holds no value of 1 GB or more.
PIECE_BYTES = 8 * 2**20

# Only a backup has this table.
backup_files = Table(
    "backup_files",
    MetaData(),
    Column("name", Text, primary_key=True),
    Column("piece", Integer, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

# SQLite's own check finds a broken file, but not a changed value.
# One for each table, and for `originals` one for each case. Only a backup has this table.
checksums = Table(
    "backup_checksums",
    MetaData(),
    Column("part", Text, primary_key=True),
    Column("sha256", Text, nullable=False),
)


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
    finish: Callable[[Connection], None] | None = None,
) -> tuple[int, list[str]]:
    """Fill an empty database, wholly or not at all. The backup is only read.

    Returns the number of cases, and the parts that were restored although they are damaged.
    `finish` may change what was restored, before anyone can see it.
    """
    if not file.is_file():
        raise OptionError(f"There is no file {file}.")
    failure = f"Cannot restore {file}"
    with database.writing() as target, _opened(file, "ro", failure) as source:
        if any(_counts(target).values()):
            raise OptionError(f"The database {database.name} is not empty; restore into a new one.")
        verdict = source.scalar(text("PRAGMA quick_check(1)"))
        if verdict != "ok":
            raise OptionError(f"{file} is damaged: {' '.join(verdict.split())}.")
        revision = text(f"SELECT version_num FROM {VERSION_TABLE}")
        is_current = source.scalar(revision) == target.scalar(revision)
        damaged = damaged_parts(source)
        if damaged and not allow_damage:
            more = f" and {len(damaged) - PARTS_NAMED:,} more" if damaged[PARTS_NAMED:] else ""
            raise OptionError(
                f"{file} is damaged in {', '.join(damaged[:PARTS_NAMED])}{more}. "
                "Use another backup, or restore this one as it is with --allow-damage."
            )
        if place_files:
            place_files(file_names(source), partial(read_file, source))
        if is_current:
            _copy(source, target, progress)
        else:
            with _migrated_copy(file, failure) as migrated:
                _copy(migrated, target, progress)
        if finish:
            finish(target)
        return _counts(target)["review_cases"], damaged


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


def write_files(backup: Connection, named: Iterable[tuple[str, bytes | Path]]) -> None:
    backup_files.create(backup)
    for name, source in named:
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            # The empty first piece makes an empty file known too.
            pieces = chain([b""], iter(partial(file.read, PIECE_BYTES), b""))
            for piece, content in enumerate(pieces):
                backup.execute(
                    insert(backup_files), {"name": name, "piece": piece, "content": content}
                )


def file_names(backup: Connection) -> list[str]:
    """None are in a backup of release 1 or 2."""
    if not inspect(backup).has_table(backup_files.name):
        return []
    return list(backup.scalars(select(backup_files.c.name).where(backup_files.c.piece == 0)))


def read_file(backup: Connection, name: str) -> Iterator[bytes]:
    query = (
        select(backup_files.c.content)
        .where(backup_files.c.name == name)
        .order_by(backup_files.c.piece)
    )
    yield from backup.scalars(query.execution_options(yield_per=1))


def write_checksums(backup: Connection) -> None:
    checksums.create(backup)
    for part, digest in _digests(backup):
        backup.execute(insert(checksums), {"part": part, "sha256": digest})


def damaged_parts(backup: Connection) -> list[str]:
    """Such as 'case ID' or 'table history'. Release 1 wrote no checksums, and so shows none."""
    if not inspect(backup).has_table(checksums.name):
        return []
    query = select(checksums.c.sha256)
    return [
        part
        for part, digest in _digests(backup)
        if backup.scalar(query.where(checksums.c.part == part)) != digest
    ]


def _digests(backup: Connection) -> Iterator[tuple[str, str]]:
    """Of the values as SQLite holds them, so that this works for every revision of the schema."""
    quote = backup.dialect.identifier_preparer.quote
    for table in inspect(backup).get_table_names():
        if table == checksums.name:
            continue
        order = ", ".join(
            map(quote, inspect(backup).get_pk_constraint(table)["constrained_columns"])
        )
        rows = backup.exec_driver_sql(f"SELECT * FROM {quote(table)} ORDER BY {order}")
        whole = hashlib.sha256()
        for row in rows:
            digest = hashlib.sha256()
            for value in row:
                data = value if isinstance(value, bytes) else repr(value).encode()
                digest.update(len(data).to_bytes(8) + data)
            if table == "originals":
                yield f"case {row.case_id}", digest.hexdigest()
                whole.update(repr(row.case_id).encode())
            else:
                whole.update(digest.digest())
        yield f"table {table}", whole.hexdigest()
