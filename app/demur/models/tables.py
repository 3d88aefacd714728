"""What the database knows of the versions, which are files."""

from sqlalchemy import Column, Double, Integer, Table

from demur.storage.schema import Id, metadata

known_versions = Table(
    "known_versions",
    metadata,
    Column("model", Id, primary_key=True),
    Column("began_at", Double, nullable=False),
    Column("changes", Integer, nullable=False),
)
