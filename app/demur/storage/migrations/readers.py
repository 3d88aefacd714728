"""Revision 0003's part for double reading."""

import sqlalchemy as sa
from alembic import op


def upgrade() -> None:
    readers = sa.Column("readers", sa.Integer(), nullable=False, server_default="1")
    op.add_column("review_cases", readers)
    op.add_column("review_cases", sa.Column("second_reviewer", sa.Text()))
    op.add_column("history", sa.Column("confirms", sa.Boolean()))
    waits = sa.text("second_reviewer IS NOT NULL")
    op.create_index(
        "cases_for_a_third",
        "review_cases",
        ["second_reviewer"],
        sqlite_where=waits,
        postgresql_where=waits,
    )
