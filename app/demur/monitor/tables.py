"""The tables of the monitor."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Index, Integer, Table, Text, text

from demur.storage.schema import Id, metadata, only_where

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

# One row for each recent image, so that a label that comes later can be matched to its answer.
answers = Table(
    "answers",
    metadata,
    Column("id", Id, primary_key=True),
    Column("stream_id", Id, nullable=False),
    Column("at", Double, nullable=False),
    Column("case_id", Id),
    # The rest are only for an image that has no case.
    Column("predicted", Text),
    Column("reference", Text),
    Column("group_name", Text),
    Column("outcome", Text),
    Column("label", Text),
    Column("value", Double),
    Column("mask_sha256", Text),
    Column("agrees", Boolean),
    # As `Task.is_wrong` takes it, in JSON. It may be a mask, and so comes last.
    Column("answer", Text),
    Index("answers_by_age", "at"),
    Index("answers_by_reference", "reference", **only_where(text("reference IS NOT NULL"))),
)

# The next two are explained in trials.py.
trials = Table(
    "trials",
    metadata,
    Column("period", BigInteger, primary_key=True),
    Column("stream_id", Id, primary_key=True),
    Column("spare", Boolean, primary_key=True),
    Column("measure", Id, primary_key=True),
    Column("label", Id, primary_key=True),
    Column("amount", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

stream_groups = Table(
    "stream_groups",
    metadata,
    Column("stream_id", Id, primary_key=True),
    Column("group_name", Id, primary_key=True),
    Column("first_at", Double, nullable=False),
    Column("first_image", Text, nullable=False),
    Column("images", BigInteger, nullable=False),
    Column("lottery", Double, nullable=False),
    Column("audit_rate", Double, nullable=False),
    Column("referred", Boolean),
    Column("case_id", Id),
    Column("measures", JSON, nullable=False),
    Index("stream_groups_by_age", "stream_id", "first_at"),
    sqlite_with_rowid=False,
)

# One row for each reviewed image in the random sample of a model with two classes. It does not
# name the case, and stays when that is deleted. Classes go by number.
sample_scores = Table(
    "sample_scores",
    metadata,
    Column("stream_id", Id, primary_key=True),
    Column("period", BigInteger, primary_key=True),
    Column("lottery", Double, primary_key=True),
    # Of the second class.
    Column("probability", Double, nullable=False),
    Column("score", Double),
    Column("accepted", Boolean, nullable=False),
    Column("answer", Integer, nullable=False),
    Column("truth", Integer, nullable=False),
    sqlite_with_rowid=False,
)
