"""Part of revision 0003: a ledger that can be read back, and a log that can only grow."""

import json

import sqlalchemy as sa
from alembic import op

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
ROWS_AT_ONCE = 1_000
FIXED_COLUMNS = "id, at, actor, action, model, details, subject"
REFUSAL = "'The log of events can only be added to.'"
ON_SQLITE = (
    *(
        f"CREATE TRIGGER {name} BEFORE {change} BEGIN SELECT RAISE(ABORT, {REFUSAL}); END"
        for name, change in (
            ("events_stay", "DELETE ON events"),
            ("events_stay_the_same", f"UPDATE OF {FIXED_COLUMNS} ON events"),
        )
    ),
    # INSERT OR REPLACE would remove a row without running the first trigger.
    """CREATE TRIGGER events_are_not_replaced BEFORE INSERT ON events
    WHEN EXISTS (SELECT 1 FROM events WHERE id = new.id) BEGIN SELECT RAISE(IGNORE); END""",
)
ON_POSTGRESQL = (
    f"""CREATE FUNCTION refuse_change_of_events() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN RAISE EXCEPTION {REFUSAL}; END $$""",
    f"""CREATE TRIGGER events_stay BEFORE DELETE OR TRUNCATE OR UPDATE OF {FIXED_COLUMNS}
    ON events FOR EACH STATEMENT EXECUTE FUNCTION refuse_change_of_events()""",
)
# Of each: its table, its columns, and the rows that it is for.
INDEXES = {
    "events_in_order": ("events", ["at"], None),
    "events_by_action": ("events", ["action", "at"], None),
    "events_by_subject": ("events", ["subject", "at"], "subject IS NOT NULL"),
    "ledger_in_order": ("ledger", ["at"], None),
    "ledger_by_stream": ("ledger", ["stream_id", "at"], None),
    "ledger_by_group": ("ledger", ["group_name", "at"], "group_name IS NOT NULL"),
    "ledger_by_state": ("ledger", ["state", "at"], "case_id IS NOT NULL"),
    "ledger_audits": ("ledger", ["at"], "case_id IS NOT NULL AND NOT referred AND NOT held"),
}


def upgrade() -> None:
    """Call this once the ledger holds the earlier answers."""
    op.add_column("events", sa.Column("subject", ID))
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    for statement in ON_SQLITE if is_sqlite else ON_POSTGRESQL:
        op.execute(statement)
    _link_receipts()
    _note_small_answers()
    for name, (table, columns, where) in INDEXES.items():
        only = sa.text(where) if where else None
        op.create_index(name, table, columns, sqlite_where=only, postgresql_where=only)


def _link_receipts() -> None:
    link = sa.text("UPDATE ledger SET receipt = :key WHERE id = :id")
    # A receipt may take 50 MB.
    receipts = sa.text("SELECT key, assessments FROM receipts").execution_options(yield_per=4)
    for key, replies in op.get_bind().execute(receipts):
        for reply in json.loads(replies):
            # Release 1 knew an answer only by its case's id.
            for entry_id in (reply["id"], reply["referral"].get("case")):
                op.get_bind().execute(link, {"key": key, "id": entry_id})


def _note_small_answers() -> None:
    """Classes and numbers. The hashes of earlier masks stay unknown."""
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    as_json = "json_quote(predicted)" if is_sqlite else "CAST(to_json(predicted) AS text)"
    op.execute(f"UPDATE ledger SET said = {as_json} WHERE predicted <> ''")
    op.execute("UPDATE ledger SET said = answer WHERE predicted = '' AND answer NOT LIKE '\"%'")
    cases = "SELECT id, assessment FROM ledger JOIN originals USING (case_id) WHERE predicted = ''"
    found = op.get_bind().execute(sa.text(cases).execution_options(yield_per=ROWS_AT_ONCE))
    for entry_id, assessment in found:
        value = (json.loads(assessment).get("prediction") or {}).get("value")
        if value is not None:
            note = sa.text("UPDATE ledger SET said = :said WHERE id = :id")
            op.get_bind().execute(note, {"said": json.dumps(value), "id": entry_id})
