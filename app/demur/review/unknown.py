"""Cases answered "none of these", and grouping them so that a new class shows itself."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, func, select

from demur.review.case_state import StoredCase
from demur.review.tables import cases, originals

# Each one costs a pass through its model when it is first shown.
MOST_CASES = 200
# Two groups are joined while the mean cosine distance between their images is below this.
WIDEST_GROUP = 0.85
SMALLEST_GROUP = 3


def read_unknown(
    connection: Connection, since: float, model: str | None
) -> dict[str, list[StoredCase]]:
    """The latest such cases that have an image, by model."""
    query = (
        select(cases)
        .join(originals)
        # A disputed audit's answer must stay hidden from its second reviewer.
        .where(cases.c.outcome == "none_of_these", cases.c.state == "closed")
        .where(cases.c.decided_at >= since, func.length(originals.c.image) > 0)
        .order_by(cases.c.decided_at.desc())
        .limit(MOST_CASES)
    )
    by_model = defaultdict(list)
    for row in connection.execute(query.where(cases.c.model == model) if model else query):
        by_model[row.model].append(StoredCase(*row))
    return dict(sorted(by_model.items()))


def group_similar(directions: NDArray[np.float32]) -> list[list[int]]:
    """Groups among (N, E) unit vectors, the largest first, each led by its most typical row.

    Rows that are like too few others are in no group.
    """
    # Loaded here, since most services never need it.
    from scipy.cluster.hierarchy import fcluster, linkage

    if len(directions) < SMALLEST_GROUP:
        return []
    numbers = fcluster(linkage(directions, "average", "cosine"), WIDEST_GROUP, "distance")
    groups = []
    for number in np.unique(numbers):
        rows = np.flatnonzero(numbers == number)
        if len(rows) >= SMALLEST_GROUP:
            typical = directions[rows] @ directions[rows].mean(axis=0)
            groups.append(rows[np.argsort(-typical, kind="stable")].tolist())
    return sorted(groups, key=len, reverse=True)
