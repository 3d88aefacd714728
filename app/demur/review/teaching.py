"""The teaching order: the cases that a model would learn most from, in turn with random ones.

A case is kept apart for certifying by its lottery number alone, and then has no `worth`. Such cases
are handed out from the lowest number up, so those answered so far are always a random sample.
"""

import random
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, select

from demur.review.tables import KEPT_APART, PENDING, TEACHES, cases

# A condition, and how the cases that meet it are sorted.
Queue = tuple[ColumnElement[bool], Sequence[ColumnElement[Any]]]
RANDOM: Queue = KEPT_APART, [cases.c.lottery.asc()]
INSTRUCTIVE: Queue = TEACHES, [cases.c.worth.desc(), cases.c.lottery.asc()]


def queues() -> list[Queue]:
    """The one to take from, and the one for when that is empty. Chance hides which is which."""
    return random.sample([RANDOM, INSTRUCTIVE], 2)


def first_cases(connection: Connection, limit: int, *conditions: ColumnElement[bool]) -> list[str]:
    """The ids of the next cases in this order, shuffled."""
    first, second = (
        connection.scalars(
            select(cases.c.id).where(PENDING, among, *conditions).order_by(*order).limit(limit)
        ).all()
        for among, order in (RANDOM, INSTRUCTIVE)
    )
    first = first[: max(limit // 2, limit - len(second))]
    ids = [*first, *second[: limit - len(first)]]
    return random.sample(ids, len(ids))
