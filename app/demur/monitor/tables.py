"""The table of the monitor."""

from sqlalchemy import JSON, Column, Table

from demur.storage.schema import Id, metadata

guards = Table(
    "guards",
    metadata,
    Column("model", Id, primary_key=True),
    # The part of the model's traffic, named as in the ledger's counts.
    Column("part", Id, primary_key=True),
    Column("state", JSON, nullable=False),
)
