"""Leases: a case is with one reviewer at a time, and comes back if they walk away."""

import time

from sqlalchemy import ColumnElement, Connection, func, select, update

from demur.review import schema
from demur.review.cases import describe, matching, read_assessments
from demur.review.database import insert_into
from demur.review.errors import ConflictError
from demur.review.records import Claim, ClaimRequest, Opinion
from demur.review.schema import PENDING, backlog, cases
from demur.review.stored import StoredCase, read_case
from demur.review.streams import read_stream

ORDERS = {"oldest": [cases.c.id.asc()], "doubtful": [cases.c.doubt.desc(), cases.c.id.asc()]}


def claim(connection: Connection, wanted: ClaimRequest, reviewer: str, seconds: float) -> Claim:
    case: StoredCase | None
    if wanted.case:
        case = read_case(connection, wanted.case, lock=True)
        refuse_if_held(case, reviewer)
    else:
        case = _next_free(connection, wanted, reviewer)
    left = _left(connection, wanted, reviewer)
    if case is None:
        return Claim(case=None, classes=(), lease_seconds=seconds, left=left)
    lease = {"held_by": reviewer, "held_until": time.time() + seconds}
    connection.execute(update(cases).where(cases.c.id == case.id).values(lease))
    if wanted.predicted:
        _note_seen(connection, case.id, reviewer)
    return Claim(
        case=describe(connection, [case], blind_for=reviewer)[0],
        classes=read_stream(connection, case.stream_id).classes,
        lease_seconds=seconds,
        left=left,
    )


def release(connection: Connection, case_id: str, reviewer: str) -> None:
    if read_case(connection, case_id, lock=True).held_by == reviewer:
        freed = update(cases).values(held_by=None, held_until=0)
        connection.execute(freed.where(cases.c.id == case_id))


def reveal_opinion(connection: Connection, case_id: str, reviewer: str) -> Opinion:
    read_case(connection, case_id, lock=True)
    _note_seen(connection, case_id, reviewer)
    assessment = read_assessments(connection, [case_id])[case_id]
    return Opinion.model_validate(assessment, from_attributes=True)


def refuse_if_held(case: StoredCase, reviewer: str) -> None:
    if case.held_by_another(reviewer):
        raise ConflictError(f"This case is with {case.held_by}.", code="case_held")


def _note_seen(connection: Connection, case_id: str, reviewer: str) -> None:
    statement = insert_into(connection.dialect.name, schema.opinions_seen).on_conflict_do_nothing()
    connection.execute(statement, {"case_id": case_id, "reviewer": reviewer})


def _awaiting(wanted: ClaimRequest, reviewer: str) -> list[ColumnElement[bool]]:
    """Nobody gives the second opinion on their own verdict."""
    return [
        cases.c.first_reviewer != reviewer,
        *matching(
            model=wanted.model,
            reference=wanted.reference,
            group_name=wanted.group,
            predicted=wanted.predicted,
        ),
    ]


def _next_free(connection: Connection, wanted: ClaimRequest, reviewer: str) -> StoredCase | None:
    query = (
        select(cases)
        .where(PENDING, *_awaiting(wanted, reviewer), cases.c.held_until <= time.time())
        .order_by(*ORDERS[wanted.order])
        .limit(1)
        .with_for_update(skip_locked=True)
    )
    if wanted.skip:
        query = query.where(cases.c.id.not_in(wanted.skip))
    row = connection.execute(query).first()
    return None if row is None else StoredCase(*row)


def _left(connection: Connection, wanted: ClaimRequest, reviewer: str) -> int:
    if wanted.reference or wanted.group:
        query = select(func.count()).where(PENDING, *_awaiting(wanted, reviewer))
    else:
        query = select(func.sum(backlog.c.amount)).where(backlog.c.first_reviewer != reviewer)
        for name, value in (("model", wanted.model), ("predicted", wanted.predicted)):
            if value:
                query = query.where(backlog.c[name] == value)
    return int(connection.scalar(query) or 0)
