"""Finding whether a challenger's answers were wrong, as verdicts come and change.

The result is stored, since comparing thousands of masks would take too long for a page.
"""

import json
from typing import Any

from sqlalchemy import Connection, Row, select, update

from demur.monitor.ledger.streams import read_stream
from demur.review.attachments import read_truth
from demur.review.challenger.comparison import first_opinions
from demur.review.challenger.tables import shadow_answers
from demur.review.judging import ModelAnswer
from demur.review.tables import cases

# The case's revision, and whether the answer was wrong by it. None if that is not known.
Judgement = tuple[int, bool | None]


def due(connection: Connection, trial_id: str, limit: int) -> list[str]:
    """The cases that the challenger accepted, and whose verdict has changed since it was judged."""
    query = (
        select(cases.c.id)
        .join_from(shadow_answers, cases)
        .where(
            shadow_answers.c.trial == trial_id,
            shadow_answers.c.accepted,
            shadow_answers.c.judged_revision != cases.c.revision,
        )
    )
    return list(connection.scalars(query.limit(limit)))


def judge(connection: Connection, trial_id: str, case_id: str) -> Judgement | None:
    """None if the case has been deleted."""
    query = select(cases, shadow_answers.c.answer).join_from(shadow_answers, cases)
    query = query.where(shadow_answers.c.trial == trial_id, cases.c.id == case_id)
    case = connection.execute(query).first()
    return None if case is None else (case.revision, _was_wrong(connection, case))


def _was_wrong(connection: Connection, case: Row[Any]) -> bool | None:
    if case.state == "open":
        return None
    stream, answer = read_stream(connection, case.stream_id), json.loads(case.answer)
    verdict = first_opinions(connection, [case.id]).get(case.id, case)
    truth = read_truth(connection, case.id, stream.open_task(), verdict.truth)
    if truth is None and stream.labels and answer not in stream.labels:
        return None  # The reviewer was not offered this class.
    return ModelAnswer(stream.open_task(), answer).is_wrong(truth)


def store(connection: Connection, trial_id: str, judgements: dict[str, Judgement]) -> None:
    for case_id, (revision, wrong) in sorted(judgements.items()):
        this = update(shadow_answers).filter_by(case_id=case_id, trial=trial_id)
        connection.execute(this.values(judged_revision=revision, wrong=wrong))
