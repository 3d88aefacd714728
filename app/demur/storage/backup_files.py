"""Files inside a backup, in pieces, since SQLite holds no value of 1 GB or more."""

import io
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from sqlalchemy import (
    Column,
    Connection,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    insert,
    inspect,
    select,
)

PIECE_BYTES = 8 * 2**20

# Only a backup has this table.
files = Table(
    "backup_files",
    MetaData(),
    Column("name", Text, primary_key=True),
    Column("piece", Integer, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)


def write_files(backup: Connection, named: Iterable[tuple[str, bytes | Path]]) -> None:
    files.create(backup)
    for name, source in named:
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            # The empty first piece makes an empty file known too.
            pieces = chain([b""], iter(partial(file.read, PIECE_BYTES), b""))
            for piece, content in enumerate(pieces):
                backup.execute(insert(files), {"name": name, "piece": piece, "content": content})


def file_names(backup: Connection) -> list[str]:
    """None are in a backup of release 1 or 2."""
    if not inspect(backup).has_table(files.name):
        return []
    return list(backup.scalars(select(files.c.name).where(files.c.piece == 0)))


def read_file(backup: Connection, name: str) -> Iterator[bytes]:
    query = select(files.c.content).where(files.c.name == name).order_by(files.c.piece)
    yield from backup.scalars(query.execution_options(yield_per=1))
