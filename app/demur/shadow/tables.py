"""What challengers would have answered."""

from sqlalchemy import Column, ForeignKey, Table, Text

from demur.review.tables import cases
from demur.storage.schema import Id, metadata

shadow_answers = Table(
    "shadow_answers",
    metadata,
    Column("case_id", Id, ForeignKey(cases.c.id, ondelete="CASCADE"), primary_key=True),
    Column("trial", Id, primary_key=True),
    # Null if the challenger would have referred the image.
    Column("accepted_as", Text),
)
