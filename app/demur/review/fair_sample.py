"""Which of the cases that were kept apart may certify a model.

The answered ones are no random sample by themselves, since hard cases may have been left for later.
So the sample is all cases that came before some moment and drew a number below some limit, with the
moment and the limit chosen so that none of them lacks a verdict.
"""

import heapq
from collections.abc import Iterable

from sqlalchemy import Connection, func, select

from demur.monitor.tables import streams
from demur.review.tables import KEPT_APART, cases


def fair_cases(connection: Connection, model: str, since: float = 0) -> set[str]:
    # Retention removes only answered cases, so what is left from before it is not random.
    purged = select(func.max(streams.c.purged_until)).where(streams.c.model == model)
    start = max(since, connection.scalar(purged) or 0)
    query = select(cases.c.id, cases.c.lottery, cases.c.outcome.is_not(None)).where(
        KEPT_APART, cases.c.model == model, cases.c.created_at > start
    )
    rows = connection.execute(query.order_by(cases.c.id))
    return largest_without_gaps((case_id, number, answered) for case_id, number, answered in rows)


def largest_without_gaps(arrivals: Iterable[tuple[str, float, bool]]) -> set[str]:
    """From each case's id, lottery number and whether it is answered, in the order they came."""
    arrivals = list(arrivals)
    # The numbers below the limit so far, negated so that the heap gives the highest.
    numbers: list[float] = []
    limit, most, best_end, best_limit = 1.0, 0, 0, 0.0
    for end, (_, number, answered) in enumerate(arrivals, start=1):
        if not answered:
            limit = min(limit, number)
            while numbers and -numbers[0] >= limit:
                heapq.heappop(numbers)
        elif number < limit:
            heapq.heappush(numbers, -number)
        if len(numbers) > most:
            most, best_end, best_limit = len(numbers), end, limit
    return {case_id for case_id, number, _ in arrivals[:best_end] if number < best_limit}
