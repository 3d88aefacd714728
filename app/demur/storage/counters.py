"""Adding to tables of running counts, which have a primary key and an `amount`."""

import functools
from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, Executable, Table

from demur.storage.database import insert_into


def add_amounts(
    connection: Connection, table: Table, amounts: Mapping[Any, int], **columns: Any
) -> None:
    """Add each amount to the row with that key. Rows go in order, so replicas cannot deadlock."""
    names = [column.name for column in table.primary_key]
    rows = [
        dict(zip(names, key, strict=True), amount=amount, **columns)
        for key, amount in sorted(amounts.items())
        if amount
    ]
    if rows:
        connection.execute(_addition(connection.dialect.name, table), rows)


@functools.cache
def _addition(dialect: str, table: Table) -> Executable:
    insert = insert_into(dialect, table)
    replaced = {
        column.name: insert.excluded[column.name] for column in table.c if not column.primary_key
    }
    return insert.on_conflict_do_update(
        index_elements=list(table.primary_key),
        set_={**replaced, "amount": table.c.amount + insert.excluded.amount},
    )
