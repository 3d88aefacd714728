"""Checksums inside a backup. SQLite's own check finds a broken file, but not a changed value."""

import hashlib
from collections.abc import Iterator

from sqlalchemy import Column, Connection, MetaData, Table, Text, insert, inspect, select

# One for each table, and for `originals` one for each case. Only a backup has this table.
checksums = Table(
    "backup_checksums",
    MetaData(),
    Column("part", Text, primary_key=True),
    Column("sha256", Text, nullable=False),
)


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
