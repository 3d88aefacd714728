"""Recording truth that comes later. For an image that became a case, it is the case's verdict."""

from dataclasses import dataclass, replace

from sqlalchemy import ColumnElement, Connection, select, update

from demur.cells import loose_spelling, squashed
from demur.core.errors import ConflictError, NotFoundError
from demur.core.labels import in_a_cell
from demur.core.tags import read_part
from demur.monitor.ledger.entries import LedgerEntry, Result, entry_of_case
from demur.monitor.ledger.posting import Posting
from demur.monitor.ledger.streams import read_stream
from demur.monitor.ledger.tables import ledger
from demur.monitor.webhooks.outbox import Outbox
from demur.review import verdicts
from demur.review.added_classes import open_task
from demur.review.claims import NO_LEASE, record_opinion_seen
from demur.review.schemas import Label, RecordedLabel
from demur.review.stored_cases import Finding, read_case, read_history, readings, within
from demur.review.tables import cases
from demur.review.verdicts import Judged, ModelAnswer
from demur.tasks.task import Task


@dataclass(frozen=True)
class Source:
    """Where a label comes from."""

    author: str
    # False for someone's verdict from another tool, which may need a second opinion as any other.
    is_truth: bool = True
    opinion_seen: bool = False
    # How many people must answer a case, if the label is no truth.
    readers: int = 1


def read_answer(connection: Connection, label: Label, limit: str = "") -> tuple[Label, ModelAnswer]:
    """The model's answer, and the label with its image's id, so that it cannot come to another.

    An image that lacks the tags of `limit` is not found.
    """
    entry = _find(connection, label, limit)
    if entry.case_id is not None:
        answer = verdicts.read_answer(connection, entry.case_id)
    else:
        stream = read_stream(connection, entry.stream_id)
        task = open_task(connection, stream)
        answer = ModelAnswer(task, entry.answer, catch_all=stream.catch_all)
    label = _in_model_spelling(label, answer.task)
    return label.model_copy(update={"id": entry.id}), answer


def _in_model_spelling(label: Label, task: Task) -> Label:
    """Take a typed `Three` for the class `three`, and `None of these` for that outcome."""
    if label.label is None:
        return label
    is_class = loose_spelling(label.label) in map(loose_spelling, task.classes)
    for outcome in ("none_of_these", "unusable"):
        if squashed(outcome) == squashed(label.label) and not is_class:
            return label.model_copy(update={"label": None, "outcome": outcome})
    if not task.labels:
        return label
    return label.model_copy(
        update={"label": None} | {task.truth_field: task.read_truth(label.label)}
    )


def record(
    connection: Connection, outbox: Outbox, label: Label, judged: Judged, source: Source
) -> RecordedLabel:
    entry = _find(connection, label)
    if entry.case_id is None:
        # A hold may make a case of it at this moment.
        entry = _find(connection, label, lock=True)
    if entry.case_id is None:
        changed = _label_answer(connection, entry, judged)
    else:
        read_case(connection, entry.case_id, lock=True)
        entry = entry_of_case(connection, str(entry.case_id))
        changed = _label_case(connection, outbox, entry, label, judged, source)
    # A further reader replaces no verdict, and must not learn what the others found.
    is_a_reading = entry.state == "disputed" and not source.is_truth
    replaced = not is_a_reading and Finding.of(entry) not in (Finding(), judged.finding)
    return RecordedLabel(
        case=entry.case_id,
        changed=changed,
        replaced=_in_words(entry) if replaced else None,
    )


def _in_words(entry: LedgerEntry) -> str:
    if isinstance(entry.truth, tuple):
        return in_a_cell(entry.truth)
    return str(entry.outcome if entry.truth is None else entry.truth)


def _find(
    connection: Connection, label: Label, limit: str = "", *, lock: bool = False
) -> LedgerEntry:
    column = ledger.c
    conditions: list[ColumnElement[bool]]
    if label.id:
        conditions = [(column.id == label.id) | (column.case_id == label.id)]
    else:
        conditions = [column.reference == label.reference]
        if label.group:
            conditions.append(column.group_name == label.group)
        conditions += within(read_part(label.tag), ledger)
    conditions += within(limit, ledger)
    if label.model:
        conditions.append(column.model == label.model)
    # The entry of a deleted case has neither.
    conditions.append(column.case_id.is_not(None) | column.answer.is_not(None))
    query = select(ledger).where(*conditions).limit(2)
    rows = connection.execute(query.with_for_update() if lock else query).all()
    if not rows:
        whose = f"of '{label.model}' " if label.model else ""
        raise NotFoundError(
            f"No image {whose}has this {'id' if label.id else 'reference'}. "
            "An accepted one is remembered for DEMUR_LABEL_DAYS days.",
            code="unknown_image",
        )
    if len(rows) > 1:
        raise ConflictError(
            "Several images have this reference; give the id, or add the model or the group.",
            code="ambiguous_reference",
        )
    return LedgerEntry(*rows[0])


def _label_case(
    connection: Connection,
    outbox: Outbox,
    entry: LedgerEntry,
    label: Label,
    judged: Judged,
    source: Source,
) -> bool:
    case = read_case(connection, str(entry.case_id))
    settled = []
    if case.state == "disputed" and not source.is_truth:
        # Agreeing with a disputed case is a second opinion, unless it comes from the same person.
        given = readings(read_history(connection, [case.id])[case.id])
        settled = [Finding.of(each) for each in given if each.reviewer == source.author]
    elif case.state == "closed":
        is_unconfirmed = source.is_truth and entry.result in ("prompted", "contested")
        settled = [] if is_unconfirmed else [Finding.of(case)]
    if judged.finding in settled:
        return False
    # A reviewer who has the case open is told that it was answered meanwhile.
    connection.execute(update(cases).where(cases.c.id == case.id).values(NO_LEASE))
    if source.opinion_seen:
        record_opinion_seen(connection, case.id, source.author)
    verdicts.give(
        connection,
        outbox,
        case.id,
        label,
        source.author,
        judged,
        final=source.is_truth,
        readers=source.readers,
    )
    return True


def _label_answer(connection: Connection, entry: LedgerEntry, judged: Judged) -> bool:
    outcome, truth = judged.finding
    if Finding.of(entry) == judged.finding:
        return False
    result: Result = "right" if judged.agrees else "wrong"
    if outcome == "unusable":
        result = "unusable"
    posting = Posting()
    labelled = replace(entry, state="labelled", outcome=outcome, truth=truth, result=result)
    posting.change(read_stream(connection, entry.stream_id), entry, labelled)
    posting.write(connection)
    return True
