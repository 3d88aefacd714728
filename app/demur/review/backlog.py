"""The running count of the cases that await a person."""

import time
from collections import Counter
from collections.abc import Iterable

from sqlalchemy import Connection, func, select

from demur.monitor.schemas import Backlog
from demur.review.case_state import StoredCase
from demur.review.tables import PENDING, backlog, cases
from demur.storage.database import add_amounts


def recount(
    connection: Connection, before: Iterable[StoredCase], after: Iterable[StoredCase]
) -> None:
    """Call this last in a transaction that changed cases, so that replicas cannot deadlock."""
    amounts: Counter[tuple[str, str, str]] = Counter()
    for sign, some in ((-1, before), (1, after)):
        for case in some:
            if case.state != "closed":
                amounts[case.model, case.predicted, case.first_reviewer] += sign
    add_amounts(connection, backlog, amounts)


def waiting(connection: Connection, model: str | None) -> Backlog:
    """The cases that await a person."""
    query = select(backlog.c.first_reviewer, func.sum(backlog.c.amount))
    oldest = select(cases.c.created_at).where(PENDING)
    if model:
        query, oldest = query.where(backlog.c.model == model), oldest.where(cases.c.model == model)
    rows = connection.execute(query.group_by(backlog.c.first_reviewer))
    by_reviewer = {reviewer: int(amount) for reviewer, amount in rows}
    waits = any(by_reviewer.values())
    unanswered = by_reviewer.pop("", 0)
    created = connection.scalar(oldest.order_by(cases.c.id).limit(1)) if waits else None
    return Backlog(
        open=unanswered,
        disputed=sum(by_reviewer.values()),
        oldest_seconds=None if created is None else max(0, time.time() - created),
    )
