"""The table of messages that are still to be sent."""

from sqlalchemy import Column, Double, ForeignKey, Index, Integer, Table, Text

from demur.storage.schema import Id, metadata

outbox = Table(
    "outbox",
    metadata,
    Column("id", Id, primary_key=True),
    Column("case_id", Id, ForeignKey("review_cases.id", ondelete="CASCADE")),
    Column("body", Text, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("due_at", Double, nullable=False),
    Column("last_error", Text),
    Index("outbox_by_due", "due_at"),
    Index("outbox_by_case", "case_id"),
)
