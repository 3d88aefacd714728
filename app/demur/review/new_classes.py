"""Making a class of cases that reviewers answered with "none of these"."""

from collections.abc import Sequence
from functools import partial

from sqlalchemy import ColumnElement, Connection, or_, select

from demur.errors import ConflictError
from demur.review import added_classes, late_labels
from demur.review.case_state import read_case
from demur.review.label_files import Step
from demur.review.tables import cases
from demur.schemas.learning import Label, RecordedLabel
from demur.webhooks.outbox import Outbox


def without_class(connection: Connection, model: str, known: Sequence[str]) -> ColumnElement[bool]:
    """The cases that are "none of these", or of an added class that was removed again."""
    classes = [*known, *added_classes.read(connection, model)]
    lacks_one = or_(cases.c.outcome == "none_of_these", cases.c.label.not_in(classes))
    return (cases.c.model == model) & cases.c.decided_at.is_not(None) & lacks_one


def relabelling(
    outbox: Outbox, model: str, known: Sequence[str], name: str, ids: Sequence[str], author: str
) -> list[tuple[str, Step]]:
    """A step for each case, which corrects its verdict to the class `name`."""

    def relabel(case_id: str, connection: Connection) -> RecordedLabel:
        case = read_case(connection, case_id, lock=True)
        this = select(cases.c.id).where(cases.c.id == case_id)
        is_free = connection.scalar(this.where(without_class(connection, model, known)))
        if not is_free and (case.model, case.label) != (model, name):
            raise ConflictError("It is not among this model's 'none of these' cases.")
        return late_labels.record(connection, outbox, Label(id=case_id, label=name), author)

    return [(f"case {case_id}", partial(relabel, case_id)) for case_id in dict.fromkeys(ids)]
