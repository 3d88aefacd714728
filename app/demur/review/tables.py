"""The tables of the review queue."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    literal_column,
    text,
)

from demur.storage.schema import Id, StoredTruth, metadata, only_where

# Literal SQL, because a query planner cannot match a bound parameter to a partial index.
PENDING = text("state <> 'closed'")
PENDING_KEPT_APART = text(f"{PENDING} AND worth IS NULL")
PENDING_TEACHING = text(f"{PENDING} AND worth IS NOT NULL")
WITHOUT_CLASS = text("outcome = 'none_of_these'")
KEPT_APART, TEACHES = literal_column("worth").is_(None), literal_column("worth").is_not(None)


def _case_id() -> Column[str]:
    return Column("case_id", Id, ForeignKey(cases.c.id, ondelete="CASCADE"), primary_key=True)


cases = Table(
    "review_cases",
    metadata,
    Column("id", Id, primary_key=True),
    Column("stream_id", Id, ForeignKey("streams.id"), nullable=False),
    Column("model", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("audit", Boolean, nullable=False),
    Column("lottery", Double, nullable=False),
    Column("doubt", Double, nullable=False),
    Column("predicted", Text, nullable=False),
    Column("reference", Text),
    Column("group_name", Text),
    Column("file_name", Text),
    Column("state", Text, nullable=False),
    Column("revision", Integer, nullable=False),
    Column("outcome", Text),
    Column("decided_at", Double),
    Column("first_reviewer", Text, nullable=False),
    Column("held_by", Text),
    Column("held_until", Double, nullable=False),
    Column("worth", Double),
    Column("truth", StoredTruth),
    Column("readers", Integer, nullable=False, server_default="1"),
    Column("second_reviewer", Text),
    Column("study_size", Integer, nullable=False, server_default="0"),
    Column("held_since", Double, nullable=False, server_default="0"),
    Index(
        "cases_for_a_third", "second_reviewer", **only_where(text("second_reviewer IS NOT NULL"))
    ),
    Index("cases_oldest", "id", **only_where(PENDING)),
    Index("cases_doubtful", text("doubt DESC"), "id", **only_where(PENDING)),
    Index("cases_kept_apart", "lottery", **only_where(PENDING_KEPT_APART)),
    Index("cases_that_teach", text("worth DESC"), "lottery", **only_where(PENDING_TEACHING)),
    # The same four queues for each stream, so that one site's cases are not in another's way.
    Index("stream_oldest", "stream_id", "id", **only_where(PENDING)),
    Index("stream_doubtful", "stream_id", text("doubt DESC"), "id", **only_where(PENDING)),
    Index("stream_kept_apart", "stream_id", "lottery", **only_where(PENDING_KEPT_APART)),
    Index(
        "stream_teaching",
        "stream_id",
        text("worth DESC"),
        "lottery",
        **only_where(PENDING_TEACHING),
    ),
    Index("cases_by_state", "state", "id"),
    Index("cases_by_reference", "reference", "id", **only_where(text("reference IS NOT NULL"))),
    Index("cases_by_group", "group_name", "id", **only_where(text("group_name IS NOT NULL"))),
    Index("cases_by_holder", "held_by", **only_where(text("held_by IS NOT NULL"))),
    Index("cases_by_decision", "decided_at", **only_where(text("decided_at IS NOT NULL"))),
    Index("cases_without_class", "model", "id", **only_where(WITHOUT_CLASS)),
)

# A table of its own keeps the rows of `cases`, which are often scanned and rewritten, small.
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
    Column("note", Text),
    Column("reviewer", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("opinion_seen", Boolean, nullable=False),
    Column("agrees", Boolean, nullable=False),
    Column("truth", StoredTruth),
    Column("covered", Boolean),
    Column("final", Boolean, nullable=False),
    Index("history_by_time", "at"),
    Column("confirms", Boolean),
)

attachments = Table(
    "attachments",
    metadata,
    _case_id(),
    Column("name", Id, primary_key=True),
    Column("content", Text, nullable=False),
)

opinions_seen = Table(
    "opinions_seen", metadata, _case_id(), Column("reviewer", Text, primary_key=True)
)

added_classes = Table(
    "added_classes",
    metadata,
    Column("model", Id, primary_key=True),
    Column("name", Id, primary_key=True),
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

# Accepted images, for as long as DEMUR_KEEP_IMAGE_HOURS says. A hold makes cases of them.
kept_images = Table(
    "kept_images",
    metadata,
    Column("entry_id", Id, primary_key=True),
    Column("model", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("file_name", Text),
    Column("assessment", Text, nullable=False),
    Column("for_review", Text, nullable=False),
    Column("image", LargeBinary, nullable=False),
    Index("kept_images_by_age", "at"),
)

# A running count of the waiting cases, so that no claim has to read them all.
backlog = Table(
    "backlog",
    metadata,
    Column("stream_id", Id, primary_key=True),
    Column("model", Id, primary_key=True),
    Column("predicted", Id, primary_key=True),
    Column("first_reviewer", Id, primary_key=True),
    Column("amount", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)


# What challengers would have answered.
shadow_answers = Table(
    "shadow_answers",
    metadata,
    Column("case_id", Id, ForeignKey(cases.c.id, ondelete="CASCADE"), primary_key=True),
    Column("trial", Id, primary_key=True),
    Column("accepted", Boolean, nullable=False),
    # Whether both versions referred the image, or both accepted it with the same answer.
    Column("alike", Boolean, nullable=False),
    # Whether it wrongly accepted the image, by the verdict at that revision. Null if not known.
    Column("judged_revision", Integer, nullable=False),
    Column("wrong", Boolean),
    # If it accepted the image: as `Task.is_wrong` takes it, in JSON. It may be a mask.
    Column("answer", Text),
)
