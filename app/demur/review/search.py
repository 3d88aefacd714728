"""Searching the cases."""

import re
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, or_, select, tuple_

from demur.core.errors import OptionError
from demur.review.case_state import ID_PATTERN, StoredCase
from demur.review.cases import describe
from demur.review.schemas import CaseList, Search, State
from demur.review.tables import cases

AFTER_EVERY_ID = "g"


def column_conditions(**wanted: str | bool | None) -> list[ColumnElement[bool]]:
    """Conditions on columns of `cases`. An empty value, as a form sends it, is no condition."""
    return [cases.c[name] == value for name, value in wanted.items() if value not in (None, "")]


def find_cases(
    connection: Connection, wanted: Search, blind_for: str | None = None, name_part: str = ""
) -> CaseList:
    """One page of cases. `name_part` is any part of a reference or file name, or a case's id."""
    if wanted.cursor and not re.fullmatch(ID_PATTERN, wanted.cursor):
        raise OptionError("The cursor is not the `next` of a page.", code="invalid_cursor")
    queries = [_page_query(wanted, wanted.state)]
    if blind_for and wanted.state:
        # A disputed audit is closed to its first reviewer, and open to the others.
        own = cases.c.first_reviewer == blind_for
        queries.append(
            _page_query(wanted, "disputed").where(own if wanted.state == "closed" else ~own)
        )
    if name_part:
        queries = [query.where(_is_named(name_part)) for query in queries]
    found = [StoredCase(*row) for query in queries for row in connection.execute(query)]
    page = sorted(found, key=lambda case: case.id, reverse=True)[: wanted.limit]
    return CaseList(
        items=describe(connection, page, blind_for),
        next=page[-1].id if len(found) > len(page) else None,
    )


def _is_named(part: str) -> ColumnElement[bool]:
    names = (cases.c.reference, cases.c.file_name)
    conditions = [name.icontains(part, autoescape=True) for name in names]
    # The pages call a case that has neither name "Case" and the end of its id.
    if id_end := re.fullmatch("(?:case )?([0-9a-f]{8,32})", part.lower()):
        conditions.append(cases.c.id.endswith(id_end[1]))
    return or_(*conditions)


def _page_query(wanted: Search, state: State | None) -> Select[*tuple[Any, ...]]:
    """The query for one page of cases, written so that both databases choose the right index."""
    conditions = column_conditions(
        audit=wanted.audit, model=wanted.model, reference=wanted.reference, group_name=wanted.group
    )
    query = select(cases).where(*conditions).limit(wanted.limit + 1)
    before = wanted.cursor or AFTER_EVERY_ID
    if state and not (wanted.reference or wanted.group):
        # Given `state = ...`, PostgreSQL would walk the primary key back through the backlog.
        in_range = (cases.c.state >= state, tuple_(cases.c.state, cases.c.id) < (state, before))
        return query.where(*in_range).order_by(cases.c.state.desc(), cases.c.id.desc())
    if state:
        # The suffix hides the state's index, which narrows far less than a reference or a group.
        query = query.where(cases.c.state + "" == state)
    return query.where(cases.c.id < before).order_by(cases.c.id.desc())
