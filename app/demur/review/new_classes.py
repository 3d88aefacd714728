"""Cases answered "none of these": grouping them so that a new class shows, and relabelling them."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import ColumnElement, Connection, and_, func, or_, select

from demur.core.errors import ConflictError
from demur.monitor.webhooks.outbox import Outbox
from demur.review import late_labels
from demur.review.schemas import Label, RecordedLabel
from demur.review.stored_cases import StoredCase, read_case, within
from demur.review.tables import WITHOUT_CLASS, cases, originals

# Each one costs a pass through its model when it is first shown.
MOST_CASES = 200
# Two groups are joined while the mean cosine distance between their images is below this.
WIDEST_GROUP = 0.85
SMALLEST_GROUP = 3


def without_class(model: str, removed_classes: Sequence[str]) -> ColumnElement[bool]:
    """The cases that are "none of these", or of an added class that was removed again."""
    # Only the first kind has an index, so the second is looked for only if there is any.
    of_removed = [cases.c.truth.in_(removed_classes)] if removed_classes else []
    return and_(cases.c.model == model, or_(WITHOUT_CLASS, *of_removed))


def relabel(
    connection: Connection,
    outbox: Outbox,
    label: Label,
    source: late_labels.Source,
    classless: ColumnElement[bool],
) -> RecordedLabel:
    """Correct a case's verdict to a new class, if it is among the `classless`."""
    case = read_case(connection, str(label.id), lock=True)
    is_free = connection.scalar(select(cases.c.id).where(cases.c.id == case.id, classless))
    if not is_free and (case.model, case.truth) != (label.model, label.label):
        raise ConflictError("It is not among this model's 'none of these' cases.")
    label, answer = late_labels.read_answer(connection, label)
    return late_labels.record(connection, outbox, label, answer.judge(label), source)


def read_unknown(
    connection: Connection, since: float, model: str | None, part: str = ""
) -> dict[str, list[StoredCase]]:
    """The latest such cases that have an image, by model."""
    query = (
        select(cases)
        .join(originals)
        # A disputed audit's answer must stay hidden from its second reviewer.
        .where(cases.c.outcome == "none_of_these", cases.c.state == "closed")
        .where(cases.c.decided_at >= since, func.length(originals.c.image) > 0, *within(part))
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
