"""The large parts of a case, which no list of cases reads: masks, and the model's maps."""

from functools import partial

from sqlalchemy import Connection, select

from demur.review.tables import attachments, originals
from demur.storage.database import insert_into
from demur.tasks import REPLIES, AnyAssessment
from demur.tasks.task import Answer, Task

# The assessment with the extras that a reviewer needs. A verdict's mask is named by its SHA-256.
FOR_REVIEW = "for review"


def attach(connection: Connection, case_id: str, name: str, content: str) -> None:
    statement = insert_into(connection.dialect.name, attachments).on_conflict_do_nothing()
    connection.execute(statement, {"case_id": case_id, "name": name, "content": content})


def read_attachment(connection: Connection, case_id: str, name: str) -> str | None:
    query = select(attachments.c.content).filter_by(case_id=case_id, name=name)
    content: str | None = connection.scalar(query)
    return content


def read_for_review(connection: Connection, case_id: str) -> AnyAssessment:
    """The model's assessment, with its answer and its doubt in full."""
    plain = select(originals.c.assessment).filter_by(case_id=case_id)
    whole = read_attachment(connection, case_id, FOR_REVIEW)
    return REPLIES.validate_json(whole or connection.execute(plain).scalar_one())


def read_truth(connection: Connection, case_id: str, task: Task, stored: Answer) -> Answer:
    """What a verdict on the case says, as `Task.is_wrong` takes it."""
    return task.join_truth(stored, partial(read_attachment, connection, case_id))
