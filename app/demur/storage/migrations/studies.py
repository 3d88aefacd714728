"""Revision 0003's part for studies."""

import sqlalchemy as sa
from alembic import op


def upgrade() -> None:
    size = sa.Column("study_size", sa.Integer(), nullable=False, server_default="0")
    op.add_column("review_cases", size)
