"""Making a class of cases that reviewers answered with "none of these"."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, and_, or_, select

from demur.core.errors import ConflictError
from demur.monitor.webhooks.outbox import Outbox
from demur.review import late_labels
from demur.review.case_state import read_case
from demur.review.schemas import Label, RecordedLabel
from demur.review.tables import WITHOUT_CLASS, cases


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
