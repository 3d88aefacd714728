"""Recording truth that comes later. For an image that became a case, it is the case's verdict."""

from typing import Any

from sqlalchemy import Connection, Row, select, update

from demur.errors import ConflictError, NotFoundError
from demur.monitor.streams import read_stream
from demur.monitor.tables import answers, streams
from demur.monitor.tallies import Daily, TallyChanges
from demur.review import verdicts
from demur.review.added_classes import open_task
from demur.review.case_state import read_case
from demur.review.claims import NO_LEASE, record_opinion_seen
from demur.review.search import column_conditions
from demur.review.tables import cases
from demur.schemas.cases import Outcome
from demur.schemas.learning import Label, RecordedLabel
from demur.tasks.task import Task
from demur.webhooks.outbox import Outbox


def record(
    connection: Connection, outbox: Outbox, label: Label, author: str, opinion_seen: bool = False
) -> RecordedLabel:
    case_id, answer_id = _find(connection, label)
    if case_id is None:
        return RecordedLabel(case=None, changed=_label_answer(connection, answer_id, label))
    case = read_case(connection, case_id, lock=True)
    # Agreeing with a disputed audit is a second opinion, unless it comes from the same person.
    is_settled = case.state == "closed" or case.first_reviewer == author
    if is_settled and (case.outcome, case.label) == (label.outcome, label.label):
        return RecordedLabel(case=case_id, changed=False)
    # A reviewer who has the case open is told that it was answered meanwhile.
    connection.execute(update(cases).where(cases.c.id == case_id).values(NO_LEASE))
    if opinion_seen:
        record_opinion_seen(connection, case_id, author)
    verdicts.give(connection, outbox, case_id, label, author)
    return RecordedLabel(case=case_id, changed=True)


def _find(connection: Connection, label: Label) -> tuple[str | None, str]:
    """The id of the image's case, or else that of its answer."""
    if label.id:
        of_cases, of_answers = [cases.c.id == label.id], [answers.c.id == label.id]
    else:
        of_cases = column_conditions(
            reference=label.reference, model=label.model, group_name=label.group
        )
        of_answers = [answers.c.reference == label.reference]
        if label.group:
            of_answers.append(answers.c.group_name == label.group)
        if label.model:
            ours = select(streams.c.id).where(streams.c.model == label.model)
            of_answers.append(answers.c.stream_id.in_(ours))
    case_ids = connection.scalars(select(cases.c.id).where(*of_cases).limit(2)).all()
    rows = connection.execute(select(answers.c.case_id, answers.c.id).where(*of_answers).limit(2))
    found = [*((case_id, "") for case_id in case_ids), *((row.case_id, row.id) for row in rows)]
    if not found:
        raise NotFoundError(
            f"No image has this {'id' if label.id else 'reference'}. An accepted one is "
            "remembered for DEMUR_LABEL_DAYS days.",
            code="unknown_image",
        )
    if len(found) > 1:
        raise ConflictError(
            "Several images have this reference; give the id, or add the model or the group.",
            code="ambiguous_reference",
        )
    return found[0]


def _label_answer(connection: Connection, answer_id: str, label: Label) -> bool:
    this = answers.c.id == answer_id
    answer = connection.execute(select(answers).where(this).with_for_update()).one()
    task = open_task(connection, read_stream(connection, answer.stream_id))
    task.check_verdict(label)
    if (answer.outcome, answer.label) == (label.outcome, label.label):
        return False
    connection.execute(update(answers).where(this).values(outcome=label.outcome, label=label.label))
    changes = TallyChanges()
    for sign, outcome, name in (
        (-1, answer.outcome, answer.label),
        (1, label.outcome, label.label),
    ):
        for measure, counted in _measures(answer, outcome, name, task):
            changes.daily(answer.stream_id, measure, counted, answer.at, sign)
    changes.write(connection)
    return True


def _measures(
    answer: Row[*tuple[Any, ...]], outcome: Outcome | None, label: str | None, task: Task
) -> list[tuple[Daily, str]]:
    if outcome is None:
        return []
    if outcome == "unusable":
        return [(Daily.LATE_UNUSABLE, answer.predicted)]
    if label is None:
        return [(Daily.LATE_WRONG, answer.predicted)]
    if task.is_wrong(answer.predicted, label):
        return [(Daily.LATE_WRONG, answer.predicted), (Daily.LATE_MISSED, label)]
    return [(Daily.LATE_RIGHT, answer.predicted)]
