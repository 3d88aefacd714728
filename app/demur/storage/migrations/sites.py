"""Revision 0003's part for accounts, limits by tag, and a queue for each stream."""

import sqlalchemy as sa
from alembic import op

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
PENDING = "state <> 'closed'"
BACKLOG_KEY = ("stream_id", "model", "predicted", "first_reviewer")
# Each index's order within a stream, and the cases that it holds.
QUEUES = {
    "stream_oldest": ("id", PENDING),
    "stream_doubtful": ("doubt DESC, id", PENDING),
    "stream_kept_apart": ("lottery", f"{PENDING} AND worth IS NULL"),
    "stream_teaching": ("worth DESC, lottery", f"{PENDING} AND worth IS NOT NULL"),
}


def upgrade() -> None:
    op.add_column("keys", sa.Column("part", sa.Text(), nullable=False, server_default=""))
    op.add_column("keys", sa.Column("issuer", sa.Text()))
    op.add_column("keys", sa.Column("subject", sa.Text()))

    op.drop_table("backlog")
    op.create_table(
        "backlog",
        *(sa.Column(name, ID, primary_key=True) for name in BACKLOG_KEY),
        sa.Column("amount", sa.BigInteger(), nullable=False),
        sqlite_with_rowid=False,
    )
    key = ", ".join(BACKLOG_KEY)
    op.execute(
        f"INSERT INTO backlog ({key}, amount) "
        f"SELECT {key}, count(*) FROM review_cases WHERE {PENDING} GROUP BY {key}"
    )
    for name, (order, among) in QUEUES.items():
        op.execute(f"CREATE INDEX {name} ON review_cases (stream_id, {order}) WHERE {among}")
