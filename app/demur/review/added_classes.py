"""Classes that reviewers may choose although no version of the model may know them yet."""

import unicodedata

from sqlalchemy import Connection, delete, select

from demur import tasks
from demur.core.errors import OptionError
from demur.monitor.ledger.streams import Stream
from demur.review.tables import added_classes
from demur.storage.database import insert_into
from demur.tasks.task import Task


def read(connection: Connection, model: str) -> tuple[str, ...]:
    query = select(added_classes.c.name).where(added_classes.c.model == model)
    return tuple(connection.scalars(query.order_by(added_classes.c.name)))


def classes_for(connection: Connection, stream: Stream) -> tuple[str, ...]:
    """What a verdict on one of the stream's images may name."""
    takes_more = stream.open_task().picks_one_label and not stream.catch_all
    added = read(connection, stream.model.name) if takes_more else ()
    return tuple(dict.fromkeys([*stream.classes, *added]))


def open_task(connection: Connection, stream: Stream) -> Task:
    return tasks.open_task(stream.task, classes_for(connection, stream), stream.error_limit)


def add(connection: Connection, model: str, known: tuple[str, ...], name: str) -> str:
    """Return the name as it is stored. `known` are the classes of the version in service."""
    name = " ".join(unicodedata.normalize("NFC", name).split())
    if not name or not name.isprintable():
        raise OptionError("A class needs a name of printable characters.", code="invalid_name")
    if name.casefold().replace("_", " ").strip("()") in ("none of these", "unusable"):
        raise OptionError(f"'{name}' is a verdict of its own, not a class.", code="invalid_name")
    for other in (*known, *read(connection, model)):
        if other != name and other.casefold() == name.casefold():
            raise OptionError(f"There is a class '{other}' already.", code="invalid_name")
    statement = insert_into(connection.dialect.name, added_classes).on_conflict_do_nothing()
    connection.execute(statement, {"model": model, "name": name})
    return name


def remove(connection: Connection, model: str, name: str) -> None:
    """Verdicts that name it stay as they are, and retraining takes them for "none of these"."""
    connection.execute(delete(added_classes).filter_by(model=model, name=name))
