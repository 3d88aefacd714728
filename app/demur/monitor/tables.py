"""The tables of the monitor."""

from sqlalchemy import JSON, BigInteger, Column, Double, Table, Text

from demur.storage.schema import Id, metadata

streams = Table(
    "streams",
    metadata,
    Column("id", Id, primary_key=True),
    Column("model", Text, nullable=False),
    Column("description", JSON, nullable=False),
    Column("drift", JSON),
    # Retention has removed cases up to this time, so those left before it are no random sample.
    Column("purged_until", Double, nullable=False),
)

tallies = Table(
    "tallies",
    metadata,
    Column("period", BigInteger, primary_key=True),
    Column("stream_id", Id, primary_key=True),
    Column("measure", Id, primary_key=True),
    Column("label", Id, primary_key=True),
    Column("amount", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)
