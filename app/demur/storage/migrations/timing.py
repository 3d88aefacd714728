"""Revision 0003's part for the time that a verdict takes."""

import sqlalchemy as sa
from alembic import op


def upgrade() -> None:
    op.add_column(
        "review_cases", sa.Column("held_since", sa.Double(), nullable=False, server_default="0")
    )
