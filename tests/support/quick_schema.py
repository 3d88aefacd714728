"""Giving a new SQLite database its schema at once, since migrating was a third of a short test."""

import sqlite3
from contextlib import closing
from functools import cache

from sqlalchemy import create_engine

from demur.storage.migrations import upgrade


@cache
def _migrated():
    """The statements that rebuild what the real migrations make of an empty database."""
    with closing(sqlite3.connect(":memory:")) as database:
        with create_engine("sqlite://", creator=lambda: database).begin() as connection:
            upgrade(connection)
        return [
            each for each in database.iterdump() if each not in ("BEGIN TRANSACTION;", "COMMIT;")
        ]


def quick_upgrade(connection):
    is_sqlite = connection.dialect.name == "sqlite"
    if is_sqlite and not connection.exec_driver_sql("SELECT 1 FROM sqlite_master").first():
        for statement in _migrated():
            connection.exec_driver_sql(statement)
    else:
        upgrade(connection)
