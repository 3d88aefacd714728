"""How far a model's verdicts have come, for a person to see."""

from collections import Counter
from dataclasses import dataclass

from sqlalchemy import Connection, func, select

from demur.review import claims
from demur.review.fair_sample import fair_cases
from demur.review.tables import KEPT_APART, cases


@dataclass(frozen=True)
class Progress:
    waiting: int
    # Verdicts by class: "" for a value or a mask, and None for those that give no answer.
    teaching: Counter[str | None]
    kept_apart: Counter[str | None]
    # How many of those kept apart form a random sample.
    fair: int


def read_progress(connection: Connection, model: str) -> Progress:
    kind = (KEPT_APART, cases.c.outcome, cases.c.label)
    query = select(*kind, func.count()).where(
        cases.c.model == model, cases.c.decided_at.is_not(None)
    )
    counts: dict[bool, Counter[str | None]] = {False: Counter(), True: Counter()}
    for kept_apart, outcome, label, count in connection.execute(query.group_by(*kind)):
        counts[kept_apart][label or "" if outcome == "label" else None] += count
    waiting = claims.waiting(connection, model).open
    return Progress(waiting, counts[False], counts[True], len(fair_cases(connection, model)))
