"""What challengers would have answered."""

from sqlalchemy import Boolean, Column, ForeignKey, Integer, Table, Text

from demur.review.tables import cases
from demur.storage.schema import Id, metadata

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
