"""Recording truth that comes later. For an image that became a case, it is the case's verdict."""

import json

from sqlalchemy import Connection, select, update

from demur.errors import ConflictError, NotFoundError
from demur.monitor.streams import read_stream
from demur.monitor.tables import answers, streams
from demur.monitor.tallies import Daily, TallyChanges
from demur.review import verdicts
from demur.review.added_classes import open_task
from demur.review.case_state import Finding, read_case
from demur.review.claims import NO_LEASE, record_opinion_seen
from demur.review.judging import Judged, ModelAnswer
from demur.review.search import column_conditions
from demur.review.tables import cases
from demur.schemas.learning import Label, RecordedLabel
from demur.webhooks.outbox import Outbox


def read_answer(connection: Connection, label: Label) -> tuple[Label, ModelAnswer]:
    """The model's answer, and the label with its image's id, so that it cannot come to another."""
    case_id, answer_id = _find(connection, label)
    label = label.model_copy(update={"id": case_id or answer_id})
    if case_id is not None:
        return label, verdicts.read_answer(connection, case_id)
    row = connection.execute(select(answers).where(answers.c.id == answer_id)).first()
    if row is None:
        raise _unknown("id")
    task = open_task(connection, read_stream(connection, row.stream_id))
    return label, ModelAnswer(task, json.loads(row.answer))


def record(
    connection: Connection,
    outbox: Outbox,
    label: Label,
    author: str,
    opinion_seen: bool = False,
    judged: Judged | None = None,
) -> RecordedLabel:
    """`judged` is given if the label was judged before the transaction began."""
    if judged is None:
        label, answer = read_answer(connection, label)
        judged = answer.judge(label)
    case_id, answer_id = _find(connection, label)
    if case_id is None:
        return RecordedLabel(case=None, changed=_label_answer(connection, answer_id, judged))
    case = read_case(connection, case_id, lock=True)
    # Agreeing with a disputed audit is a second opinion, unless it comes from the same person.
    is_settled = case.state == "closed" or case.first_reviewer == author
    if is_settled and Finding.of(case) == judged.finding:
        return RecordedLabel(case=case_id, changed=False)
    # A reviewer who has the case open is told that it was answered meanwhile.
    connection.execute(update(cases).where(cases.c.id == case_id).values(NO_LEASE))
    if opinion_seen:
        record_opinion_seen(connection, case_id, author)
    verdicts.give(connection, outbox, case_id, label, author, judged)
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
        raise _unknown("id" if label.id else "reference")
    if len(found) > 1:
        raise ConflictError(
            "Several images have this reference; give the id, or add the model or the group.",
            code="ambiguous_reference",
        )
    return found[0]


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(
        f"No image has this {name}. An accepted one is remembered for DEMUR_LABEL_DAYS days.",
        code="unknown_image",
    )


def _label_answer(connection: Connection, answer_id: str, judged: Judged) -> bool:
    this = answers.c.id == answer_id
    answer = connection.execute(select(answers).where(this).with_for_update()).first()
    if answer is None:
        raise _unknown("id")
    if (before := Finding.of(answer)) == judged.finding:
        return False
    connection.execute(
        update(answers).where(this).values(**judged.finding._asdict(), agrees=judged.agrees)
    )
    changes = TallyChanges()
    for sign, finding, agrees in ((-1, before, answer.agrees), (1, judged.finding, judged.agrees)):
        for measure, counted in _measures(answer.predicted, finding, agrees):
            changes.daily(answer.stream_id, measure, counted, answer.at, sign)
    changes.write(connection)
    return True


def _measures(predicted: str, finding: Finding, agrees: bool) -> list[tuple[Daily, str]]:
    if finding.outcome is None:
        return []
    if finding.outcome == "unusable":
        return [(Daily.LATE_UNUSABLE, predicted)]
    if agrees:
        return [(Daily.LATE_RIGHT, predicted)]
    missed = [] if finding.label is None else [(Daily.LATE_MISSED, finding.label)]
    return [(Daily.LATE_WRONG, predicted), *missed]
