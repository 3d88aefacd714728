"""The tables of the ledger."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Index, Table, Text, text

from demur.storage.schema import Id, StoredTruth, metadata, only_where

# Literal SQL, because a query planner cannot match a bound parameter to a partial index.
CHECKED = text("ledger.lottery < ledger.audit_rate")
SAMPLED = text(f"{CHECKED} AND ledger.lottery < ledger.sample_rate")
KEPT_APART = text("ledger.kept_apart")
# Neither a case nor a statistic needs these entries for longer than DEMUR_LABEL_DAYS.
EXPIRES = text("ledger.case_id IS NULL AND ledger.lottery >= ledger.audit_rate")
IS_AUDIT = text("case_id IS NOT NULL AND NOT referred AND NOT held")
# What is left of a deleted case only serves the statistics, and is no part of the record.
ON_RECORD = text("(ledger.case_id IS NOT NULL OR ledger.state IN ('unseen', 'labelled'))")

streams = Table(
    "streams",
    metadata,
    Column("id", Id, primary_key=True),
    Column("model", Text, nullable=False),
    Column("description", JSON, nullable=False),
    Column("drift", JSON),
    # Retention has removed cases up to this time, so those left before it are no random sample.
    Column("purged_until", Double, nullable=False),
    # Its images' tags, as `core/tags.py` writes them.
    Column("part", Text, nullable=False, server_default=""),
)

# `LedgerEntry` explains the columns.
ledger = Table(
    "ledger",
    metadata,
    Column("id", Id, primary_key=True),
    Column("stream_id", Id, nullable=False),
    Column("model", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("referred", Boolean, nullable=False),
    Column("held", Boolean, nullable=False),
    Column("lottery", Double, nullable=False),
    Column("audit_rate", Double, nullable=False),
    Column("sample_rate", Double, nullable=False),
    Column("kept_apart", Boolean, nullable=False),
    Column("score", Double),
    Column("probability", Double),
    Column("predicted", Text, nullable=False),
    Column("reference", Text),
    Column("group_name", Text),
    Column("case_id", Id),
    Column("state", Text, nullable=False),
    Column("outcome", Text),
    Column("truth", StoredTruth),
    Column("result", Text),
    Column("covered", Boolean),
    Column("reasons", Text),
    Column("guard", Text),
    Column("threshold", Double),
    Column("said", StoredTruth),
    Column("image_hashes", Text),
    Column("receipt", Text),
    # It may be a mask, and so comes last.
    Column("answer", StoredTruth),
    Index("ledger_by_time", "model", "at"),
    Index("ledger_by_case", "case_id", **only_where(text("case_id IS NOT NULL"))),
    Index("ledger_by_reference", "reference", **only_where(text("reference IS NOT NULL"))),
    Index("ledger_checked", "stream_id", "at", **only_where(text("lottery < audit_rate"))),
    Index("ledger_kept_apart", "model", "lottery", **only_where(text("kept_apart"))),
    Index("ledger_expiring", "at", **only_where(text("case_id IS NULL AND lottery >= audit_rate"))),
    Index("ledger_in_order", "at"),
    Index("ledger_by_stream", "stream_id", "at"),
    Index("ledger_by_group", "group_name", "at", **only_where(text("group_name IS NOT NULL"))),
    Index("ledger_by_state", "state", "at", **only_where(text("case_id IS NOT NULL"))),
    Index("ledger_audits", "at", **only_where(IS_AUDIT)),
)

counts = Table(
    "counts",
    metadata,
    Column("part", Id, primary_key=True),
    Column("period", BigInteger, primary_key=True),
    Column("stream_id", Id, primary_key=True),
    Column("unit", Id, primary_key=True),
    Column("measure", Id, primary_key=True),
    Column("label", Id, primary_key=True),
    Column("amount", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

group_units = Table(
    "group_units",
    metadata,
    Column("stream_id", Id, primary_key=True),
    Column("group_name", Id, primary_key=True),
    Column("first_at", Double, nullable=False),
    Column("first_image", Text, nullable=False),
    Column("images", BigInteger, nullable=False),
    Column("lottery", Double, nullable=False),
    Column("sample_rate", Double, nullable=False),
    Column("referred", Boolean),
    Column("entry_id", Id),
    Column("measures", JSON, nullable=False),
    Index("stream_groups_by_age", "stream_id", "first_at"),
    sqlite_with_rowid=False,
)
