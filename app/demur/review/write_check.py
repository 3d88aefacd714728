"""Finding out whether the database could store a case now."""

import secrets

from sqlalchemy import delete, false, insert

from demur.review.tables import cases, receipts
from demur.storage.database import Database
from demur.storage.schema import new_id

TRIAL_BYTES = 2**20


def check_writable(database: Database) -> None:
    """Raise a `StorageError` if it could not. This leaves nothing behind.

    Taking the lock costs no disk. Only after a write has failed is there a trial for room.
    """
    needs_trial = database.write_failed
    with database.writing() as connection:
        connection.execute(delete(cases).where(false()))
        if needs_trial:
            # Random, since PostgreSQL compresses what it stores.
            filler, key = secrets.token_hex(TRIAL_BYTES // 2), new_id()
            row = {"key": key, "fingerprint": "", "created_at": 0, "assessments": filler}
            connection.execute(insert(receipts), row)
            connection.execute(delete(receipts).where(receipts.c.key == key))
    if needs_trial:
        database.write_failed = False
