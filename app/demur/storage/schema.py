"""What every `tables.py` shares. Migrations build the tables. Times are seconds since 1970, UTC."""

import secrets
import time
from importlib import import_module
from typing import Any

from sqlalchemy import MetaData, Table, Text

# The packages that declare tables. Backups need them all, whatever has been imported so far.
TABLE_OWNERS = ("access", "monitor", "review", "shadow", "webhooks")
metadata = MetaData()
# Compared byte by byte on both databases, whatever the server's locale.
Id = Text().with_variant(Text(collation="C"), "postgresql")


def all_tables() -> list[Table]:
    """Every table, each after those that it refers to."""
    for owner in TABLE_OWNERS:
        import_module(f"demur.{owner}.tables")
    return metadata.sorted_tables


def only_where(condition: Any) -> dict[str, Any]:
    """The options that make an index partial, on both databases."""
    return {"sqlite_where": condition, "postgresql_where": condition}


def first_id_at(seconds: float) -> str:
    """Sorts before every id that is made from that time on."""
    return f"{int(seconds * 1e9):016x}"


def new_id() -> str:
    """Sorts by time, so that the primary key is also the queue's order and a list's cursor."""
    return f"{time.time_ns():016x}{secrets.token_hex(8)}"
