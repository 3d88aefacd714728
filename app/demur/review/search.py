"""Searching the cases and the groups, and reading a group's counts."""

import re
import time
from collections import Counter
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, func, or_, select, tuple_

from demur.core.errors import NotFoundError, OptionError
from demur.core.labels import by_class, classes_in
from demur.core.tags import read_part
from demur.monitor.ledger.counts import GROUP_PREFIX, Counts, group_part, is_group_part, read_counts
from demur.monitor.ledger.groups import NAMELESS
from demur.monitor.ledger.measures import GroupMeasure
from demur.monitor.ledger.streams import stream_ids_of, streams_within
from demur.monitor.ledger.tables import counts, streams
from demur.review.cases import describe
from demur.review.schemas import CaseList, CaseSearch, Group, Search, State
from demur.review.stored_cases import ID_PATTERN, StoredCase, read_by, within
from demur.review.tables import cases, history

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
        # A disputed case is closed to those who have answered it, and open to the others.
        own = read_by(blind_for)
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
    id_end = re.fullmatch("(?:case )?([0-9a-f]{8,32})", part.lower())
    if id_end:
        conditions.append(cases.c.id.endswith(id_end[1]))
    return or_(*conditions)


def _page_query(wanted: Search, state: State | None) -> Select[*tuple[Any, ...]]:
    """The query for one page of cases, written so that both databases choose the right index."""
    conditions = column_conditions(
        audit=wanted.audit, model=wanted.model, reference=wanted.reference, group_name=wanted.group
    )
    conditions += within(read_part(wanted.tag))
    if isinstance(wanted, CaseSearch) and wanted.changed_within is not None:
        is_recent = history.c.at >= time.time() - wanted.changed_within
        conditions.append(cases.c.id.in_(select(history.c.case_id).where(is_recent)))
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


def read_group(
    connection: Connection,
    name: str,
    model: str | None = None,
    *,
    blind: bool = False,
    part: str = "",
) -> Group:
    """With `blind`, an open audit is shown like any open case, and not under the model's class."""
    stream_ids = stream_ids_of(connection, model, part) if model or part else None
    by_stream = read_counts(connection, stream_ids, since=0, part=group_part(name))
    if not by_stream:
        raise NotFoundError("No image has been sent with that group.", code="unknown_group")
    found = sum(by_stream.values(), Counts())
    if blind:
        audits = found.pop(GroupMeasure.OPEN_AUDITS, Counter())
        found[GroupMeasure.ACCEPTED].subtract(audits)
        found[GroupMeasure.OPEN][""] += audits.total()
    # Adding up drops what has come to 0.
    decided = {"accepted": +found[GroupMeasure.ACCEPTED], "reviewed": +found[GroupMeasure.REVIEWED]}
    accepted, reviewed = map(by_class, decided.values())
    without_class = {
        by_whom: sum(amount for key, amount in by_key.items() if not classes_in(key))
        for by_whom, by_key in decided.items()
    }
    return Group(
        name=name,
        images=found.total(*set(GroupMeasure) - {GroupMeasure.OPEN_AUDITS}),
        counts=dict((accepted + reviewed).most_common()),
        accepted=accepted,
        reviewed=reviewed,
        without_class={by_whom: amount for by_whom, amount in without_class.items() if amount},
        decided={by_whom: by_key.total() for by_whom, by_key in decided.items()},
        none_of_these=found.total(GroupMeasure.NONE_OF_THESE),
        unusable=found.total(GroupMeasure.UNUSABLE),
        open=found.total(GroupMeasure.OPEN),
        open_audits=found.total(GroupMeasure.OPEN_AUDITS),
        deleted=found.total(GroupMeasure.DELETED),
    )


def models_of(connection: Connection, name: str, part: str = "") -> list[str]:
    """The models that saw the group. There are none if no group has this name."""
    saw_it = select(counts.c.stream_id).where(counts.c.part == group_part(name))
    query = streams_within(part).with_only_columns(streams.c.model).where(streams.c.id.in_(saw_it))
    return sorted(connection.scalars(query.distinct()))


def find_group_names(connection: Connection, text: str, limit: int, part: str = "") -> list[str]:
    """The group with exactly this name, or else those whose names contain it, in any case."""
    for name in (text, text.strip()):
        if models_of(connection, name, part):
            return [name]
    names = func.substr(counts.c.part, len(GROUP_PREFIX) + 1, type_=counts.c.part.type)
    query = select(counts.c.part).where(
        is_group_part(), counts.c.stream_id.in_(streams_within(part))
    )
    query = query.where(~names.startswith(NAMELESS))
    query = query.where(names.icontains(text.strip(), autoescape=True)).distinct()
    found = connection.scalars(query.order_by(counts.c.part).limit(limit))
    return [each.removeprefix(GROUP_PREFIX) for each in found]
