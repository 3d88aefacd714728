"""Handing cases out. A case is with one reviewer at a time, and comes back if they walk away."""

import random
import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select, true, update

from demur.core.errors import ConflictError
from demur.core.tags import read_part
from demur.monitor.ledger.entries import entry_of_case
from demur.monitor.ledger.streams import read_stream
from demur.review import added_classes, tables
from demur.review.cases import describe
from demur.review.reasons import explain_referral
from demur.review.schemas import Claim, ClaimRequest
from demur.review.search import column_conditions
from demur.review.stored_cases import (
    StoredCase,
    StoredEntry,
    first_of_each_stream,
    read_by,
    read_case,
    read_for_review,
    read_history,
    standing,
    with_class,
    within,
)
from demur.review.tables import KEPT_APART, PENDING, TEACHES, backlog, cases
from demur.storage.database import insert_into
from demur.tasks import REPLIES, AnyOpinion, opinion_of, task_of

NO_LEASE = {"held_by": None, "held_until": 0}
# No verdict takes longer, so such a case was left open.
LONGEST_VERDICT_SECONDS = 3_600
ORDERS = {"oldest": [cases.c.id.asc()], "doubtful": [cases.c.doubt.desc(), cases.c.id.asc()]}
# A condition, and how the cases that meet it are sorted.
Queue = tuple[ColumnElement[bool], Sequence[ColumnElement[Any]]]
# The teaching order takes these two in turn. A case is kept apart for certifying by its lottery
# number alone, and then has no `worth`. Such cases are handed out from the lowest number up, so
# those answered so far are always a random sample.
RANDOM: Queue = KEPT_APART, [cases.c.lottery.asc()]
INSTRUCTIVE: Queue = TEACHES, [cases.c.worth.desc(), cases.c.lottery.asc()]


def claim(
    connection: Connection, wanted: ClaimRequest, reviewer: str, seconds: float, readers: int = 1
) -> Claim:
    case = _choose(connection, wanted, reviewer)
    left = _count_left(connection, wanted, reviewer)
    if case is None:
        return Claim(case=None, classes=(), lease_seconds=seconds, left=left, locked=None)
    if not wanted.look:
        refuse_if_held(case, reviewer)
        now = time.time()
        since = case.held_since if case.held_until > now else now
        lease = {"held_by": reviewer, "held_since": since, "held_until": now + seconds}
        connection.execute(update(cases).where(cases.c.id == case.id).values(lease))
    if wanted.predicted:
        record_opinion_seen(connection, case.id, reviewer)
    return Claim(
        case=describe(connection, [case], blind_for=reviewer)[0],
        classes=added_classes.classes_for(connection, read_stream(connection, case.stream_id)),
        lease_seconds=seconds,
        blind=_is_blind(connection, case, readers),
        left=left,
        locked=_why_locked(connection, case, reviewer) if wanted.look else None,
    )


def _is_blind(connection: Connection, case: StoredCase, readers: int) -> bool:
    return max(readers, case.readers) > 1 or is_in_random_share(connection, case.id)


def is_in_random_share(connection: Connection, case_id: str) -> bool:
    entry = entry_of_case(connection, case_id)
    return entry.kept_apart or entry.checked


def _choose(connection: Connection, wanted: ClaimRequest, reviewer: str) -> StoredCase | None:
    if wanted.case:
        return read_case(connection, wanted.case, lock=True)
    free = _next_case(connection, wanted, reviewer, cases.c.held_until <= time.time())
    if free is None and wanted.include_own:
        return _next_case(connection, wanted, reviewer, cases.c.held_by == reviewer)
    return free


def seconds_spent(
    connection: Connection, case: StoredCase, history: Sequence[StoredEntry]
) -> float | None:
    """On the last entry of the history, if that is a first reading by the case's holder.

    A page claims a case while the one before is still on the screen, so the time runs from the
    claim or from the reviewer's previous verdict, whichever came later.
    """
    *earlier, verdict = history
    if case.held_by != verdict.reviewer or any(each.reviewer == case.held_by for each in earlier):
        return None
    start = max(case.held_since, verdict.at - LONGEST_VERDICT_SECONDS)
    column = tables.history.c
    query = select(column.at).where(column.at > start, column.at < verdict.at)
    query = query.where(column.reviewer == verdict.reviewer).order_by(column.at.desc()).limit(1)
    seconds = verdict.at - (connection.scalar(query) or case.held_since)
    return seconds if 0 <= seconds < LONGEST_VERDICT_SECONDS else None


def release(connection: Connection, case_id: str, reviewer: str) -> None:
    if read_case(connection, case_id, lock=True).held_by == reviewer:
        connection.execute(update(cases).where(cases.c.id == case_id).values(NO_LEASE))


def release_all(connection: Connection, reviewer: str) -> None:
    connection.execute(update(cases).where(cases.c.held_by == reviewer).values(NO_LEASE))


def look_at_opinion(connection: Connection, case_id: str, reviewer: str) -> StoredCase:
    """Call this before showing anything that tells what the model thought."""
    case = read_case(connection, case_id, lock=True)
    record_opinion_seen(connection, case_id, reviewer)
    return case


def reveal_opinion(connection: Connection, case_id: str, reviewer: str, readers: int) -> AnyOpinion:
    case = look_at_opinion(connection, case_id, reviewer)
    reply = read_for_review(connection, case_id)
    opinion = opinion_of(reply)
    reason = explain_referral(reply.referral, blind=_is_blind(connection, case, readers))
    task, whole = task_of(reply), reply.model_dump(exclude={"images"})
    alone = (REPLIES.validate_python(whole | image.model_dump()) for image in reply.images or ())
    why, captions = f"{reason} {task.describe_doubt(opinion)}", tuple(map(task.caption, alone))
    return opinion.model_copy(update={"why": why, "captions": captions})


def refuse_if_held(case: StoredCase, reviewer: str) -> None:
    if case.held_by_another(reviewer):
        raise ConflictError(f"This case is with {case.held_by}.", code="case_held")


def refuse_if_settled(history: list[StoredEntry], reviewer: str) -> None:
    """No reviewer overrules a later truth, nor the second opinion on their own verdict."""
    has_answered = False
    for verdict in standing(history):
        if verdict.final:
            raise ConflictError(
                f"{verdict.reviewer} recorded the truth about this image as a label, "
                "so only another label can correct it.",
                code="label_is_final",
            )
        if verdict.action == "second_opinion" and has_answered:
            raise ConflictError(
                f"{verdict.reviewer} gave a second opinion on your verdict, "
                "so only another reviewer can correct this case.",
                code="second_opinion_given",
            )
        has_answered = has_answered or verdict.reviewer == reviewer


def _why_locked(connection: Connection, case: StoredCase, reviewer: str) -> str | None:
    try:
        refuse_if_settled(read_history(connection, [case.id])[case.id], reviewer)
        refuse_if_held(case, reviewer)
    except ConflictError as error:
        return str(error)
    return None


def record_opinion_seen(connection: Connection, case_id: str, reviewer: str) -> None:
    statement = insert_into(connection.dialect.name, tables.opinions_seen).on_conflict_do_nothing()
    connection.execute(statement, {"case_id": case_id, "reviewer": reviewer})


def _conditions(wanted: ClaimRequest, reviewer: str) -> list[ColumnElement[bool]]:
    """Conditions for the request's filters, leaving out cases that this reviewer has answered."""
    return [
        ~read_by(reviewer),
        *column_conditions(
            model=wanted.model,
            reference=wanted.reference,
            group_name=wanted.group,
        ),
        *with_class(cases.c.predicted, wanted.predicted),
    ]


def _next_case(
    connection: Connection, wanted: ClaimRequest, reviewer: str, available: ColumnElement[bool]
) -> StoredCase | None:
    query = (
        select(cases)
        .where(PENDING, *_conditions(wanted, reviewer), available)
        .limit(1)
        .with_for_update(skip_locked=True)
    )
    if wanted.skip:
        query = query.where(cases.c.id.not_in(wanted.skip))
    part = read_part(wanted.tag)
    for among, order in _queues(wanted.order):
        if part and not (wanted.reference or wanted.group):
            firsts = first_of_each_stream(
                query.where(among), order, part, model=wanted.model, predicted=wanted.predicted
            )
            found = select(cases).where(cases.c.id.in_(connection.scalars(firsts).all())).limit(1)
        else:
            found = query.where(among, *within(part))
        row = connection.execute(found.order_by(*order)).first()
        if row is not None:
            return StoredCase(*row)
    return None


def _count_left(connection: Connection, wanted: ClaimRequest, reviewer: str) -> int:
    part = read_part(wanted.tag)
    if wanted.reference or wanted.group:
        query = select(func.count()).where(PENDING, *_conditions(wanted, reviewer), *within(part))
        return connection.scalar(query) or 0
    waiting = select(func.sum(backlog.c.amount)).where(backlog.c.first_reviewer != reviewer)
    waiting = waiting.where(*within(part, backlog))
    read_second = select(func.count()).where(cases.c.second_reviewer == reviewer, *within(part))
    waiting = waiting.where(*with_class(backlog.c.predicted, wanted.predicted))
    read_second = read_second.where(*with_class(cases.c.predicted, wanted.predicted))
    if wanted.model:
        waiting = waiting.where(backlog.c.model == wanted.model)
        read_second = read_second.where(cases.c.model == wanted.model)
    return int(connection.scalar(waiting) or 0) - (connection.scalar(read_second) or 0)


def _queues(order: str) -> list[Queue]:
    """The queues to take from, each for when the one before is empty."""
    if order == "teaching":
        # Chance hides from the reviewer which kind a case is.
        return random.sample([RANDOM, INSTRUCTIVE], 2)
    return [(true(), ORDERS[order])]


def most_instructive(
    connection: Connection, limit: int, *conditions: ColumnElement[bool]
) -> list[str]:
    """The ids of the next cases in the teaching order, shuffled."""
    first, second = (
        connection.scalars(
            select(cases.c.id).where(PENDING, among, *conditions).order_by(*order).limit(limit)
        ).all()
        for among, order in (RANDOM, INSTRUCTIVE)
    )
    first = first[: max(limit // 2, limit - len(second))]
    ids = [*first, *second[: limit - len(first)]]
    return random.sample(ids, len(ids))
