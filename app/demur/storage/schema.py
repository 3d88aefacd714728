"""What every `tables.py` shares. Migrations build the tables. Times are seconds since 1970, UTC."""

import json
import secrets
import time
from importlib import import_module
from typing import Any

from sqlalchemy import Dialect, MetaData, Table, Text, TypeDecorator

# Backups need every table, whatever has been imported so far.
MODULES_WITH_TABLES = (
    "access.keys",
    "models.known_versions",
    "monitor.guard.state",
    "monitor.ledger.tables",
    "monitor.webhooks.outbox",
    "review.tables",
    "storage.events",
)

metadata = MetaData()
# Compared byte by byte on both databases, whatever the server's locale.
Id = Text().with_variant(Text(collation="C"), "postgresql")


class StoredTruth(TypeDecorator[Any]):
    """A truth or an answer of any task, as JSON in plain text, which both databases can compare.

    A set of classes is a sorted list, so that equal sets are equal text.
    """

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        if isinstance(value, tuple):
            value = sorted(value)
        return None if value is None else json.dumps(value, ensure_ascii=False)

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        truth = None if value is None else json.loads(value)
        return tuple(truth) if isinstance(truth, list) else truth


def all_tables() -> list[Table]:
    """Every table, each after those that it refers to."""
    for module in MODULES_WITH_TABLES:
        import_module(f"demur.{module}")
    return metadata.sorted_tables


def only_where(condition: Any) -> dict[str, Any]:
    """The options that make an index partial, on both databases."""
    return {"sqlite_where": condition, "postgresql_where": condition}


def new_id() -> str:
    """Sorts by time, so that the primary key is also the queue's order and a list's cursor."""
    return f"{time.time_ns():016x}{secrets.token_hex(8)}"
