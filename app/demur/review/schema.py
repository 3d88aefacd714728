"""The tables as they are today; `migrations/` builds them. Times are seconds since 1970, UTC."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

metadata = MetaData()
# Compared byte by byte on both databases, whatever the server's locale.
Id = Text().with_variant(Text(collation="C"), "postgresql")

# Spelled out, because a planner cannot match a bound parameter to a partial index.
PENDING = text("state <> 'closed'")
NOT_REVOKED = text("revoked_at IS NULL")


def _only(condition: Any) -> dict[str, Any]:
    return {"sqlite_where": condition, "postgresql_where": condition}


def _case_id() -> Column[str]:
    return Column("case_id", Id, ForeignKey("cases.id", ondelete="CASCADE"), primary_key=True)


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

cases = Table(
    "cases",
    metadata,
    Column("id", Id, primary_key=True),
    Column("stream_id", Id, ForeignKey("streams.id"), nullable=False),
    Column("model", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("audit", Boolean, nullable=False),
    Column("lottery", Double, nullable=False),
    Column("audit_rate", Double, nullable=False),
    Column("doubt", Double, nullable=False),
    Column("predicted", Text, nullable=False),
    Column("reference", Text),
    Column("group_name", Text),
    Column("file_name", Text),
    Column("state", Text, nullable=False),
    Column("revision", Integer, nullable=False),
    Column("outcome", Text),
    Column("label", Text),
    Column("decided_at", Double),
    Column("first_reviewer", Text, nullable=False),
    Column("overturned", Boolean, nullable=False),
    Column("held_by", Text),
    Column("held_until", Double, nullable=False),
    Index("cases_oldest", "id", **_only(PENDING)),
    Index("cases_doubtful", text("doubt DESC"), "id", **_only(PENDING)),
    Index("cases_by_state", "state", "id"),
    Index("cases_by_reference", "reference", "id", **_only(text("reference IS NOT NULL"))),
    Index("cases_by_group", "group_name", "id", **_only(text("group_name IS NOT NULL"))),
    Index("cases_by_decision", "decided_at", **_only(text("decided_at IS NOT NULL"))),
)

# Apart from `cases`, whose rows are scanned and rewritten.
originals = Table(
    "originals",
    metadata,
    _case_id(),
    Column("assessment", Text, nullable=False),
    Column("image", LargeBinary, nullable=False),
)

history = Table(
    "history",
    metadata,
    _case_id(),
    Column("revision", Integer, primary_key=True),
    Column("action", Text, nullable=False),
    Column("outcome", Text),
    Column("label", Text),
    Column("note", Text),
    Column("reviewer", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("opinion_seen", Boolean, nullable=False),
)

opinions_seen = Table(
    "opinions_seen", metadata, _case_id(), Column("reviewer", Text, primary_key=True)
)

receipts = Table(
    "receipts",
    metadata,
    Column("key", Id, primary_key=True),
    Column("fingerprint", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("assessments", Text, nullable=False),
    Index("receipts_by_age", "created_at"),
)

# The next three hold running counts, so that no question has to read every case.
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

backlog = Table(
    "backlog",
    metadata,
    Column("model", Id, primary_key=True),
    Column("predicted", Id, primary_key=True),
    Column("first_reviewer", Id, primary_key=True),
    Column("amount", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

group_tallies = Table(
    "group_tallies",
    metadata,
    Column("group_name", Id, primary_key=True),
    Column("model", Id, primary_key=True),
    Column("measure", Id, primary_key=True),
    Column("label", Id, primary_key=True),
    Column("amount", BigInteger, nullable=False),
    Column("changed_at", Double, nullable=False),
    sqlite_with_rowid=False,
)

outbox = Table(
    "outbox",
    metadata,
    Column("id", Id, primary_key=True),
    Column("case_id", Id, ForeignKey("cases.id", ondelete="CASCADE")),
    Column("body", Text, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("due_at", Double, nullable=False),
    Column("last_error", Text),
    Index("outbox_by_due", "due_at"),
    Index("outbox_by_case", "case_id"),
)

keys = Table(
    "keys",
    metadata,
    Column("digest", Id, primary_key=True),
    Column("name", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
    Index("keys_by_name", "name", unique=True, **_only(NOT_REVOKED)),
)

sessions = Table(
    "sessions",
    metadata,
    Column("digest", Id, primary_key=True),
    Column("key_digest", Id, nullable=False),
    Column("expires_at", Double, nullable=False),
)
