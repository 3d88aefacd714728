"""The tables of keys and sign-ins."""

from sqlalchemy import Column, Double, Index, Table, Text, text

from demur.storage.schema import Id, metadata, only_where

NOT_REVOKED = text("revoked_at IS NULL")

keys = Table(
    "keys",
    metadata,
    Column("digest", Id, primary_key=True),
    Column("name", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
    Index("keys_by_name", "name", unique=True, **only_where(NOT_REVOKED)),
)

sessions = Table(
    "sessions",
    metadata,
    Column("digest", Id, primary_key=True),
    Column("key_digest", Id, nullable=False),
    Column("expires_at", Double, nullable=False),
)
