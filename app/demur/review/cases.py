"""Reading, searching and deleting cases."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, delete, select, tuple_

from demur.errors import NotFoundError, OptionError
from demur.monitor.streams import Stream, read_stream, read_streams
from demur.review import tables
from demur.review.case_state import (
    ID_PATTERN,
    StoredCase,
    StoredEntry,
    read_case,
    read_history,
    standing,
)
from demur.review.counts import CountChanges
from demur.review.tables import cases, originals
from demur.schemas.assessment import Assessment
from demur.schemas.cases import Case, CaseList, DeletedCase, Entry, Group, Search, State
from demur.webhooks.outbox import Outbox

AFTER_EVERY_ID = "g"


@dataclass(frozen=True)
class Original:
    content: bytes
    file_name: str | None
    intensity_range: tuple[float, float] | None


def describe(
    connection: Connection, stored: Sequence[StoredCase], blind_for: str | None = None
) -> list[Case]:
    """The cases as the API shows them.

    The reviewer named by `blind_for` is not shown the assessment, whether a case is an audit, or
    the verdict on which they would give the second opinion.
    """
    ids = [case.id for case in stored]
    streams = read_streams(connection, {case.stream_id for case in stored})
    histories = read_history(connection, ids)
    assessments = {} if blind_for else read_assessments(connection, ids)
    described = []
    for case in stored:
        stream, history, state = streams[case.stream_id], histories[case.id], case.state
        if blind_for and state == "disputed":
            own = case.first_reviewer == blind_for
            state, history = ("closed", history) if own else ("open", [])
        verdicts = standing(history)
        described.append(
            Case(
                id=case.id,
                task=stream.task,
                state=state,
                revision=case.revision,
                created_at=case.created_at,
                reference=case.reference,
                group=case.group_name,
                file=case.file_name,
                model=stream.model,
                policy=stream.policy,
                policy_version=stream.policy_version,
                audit=None if blind_for else case.audit,
                assessment=assessments.get(case.id),
                verdict=_entry(verdicts[-1], stream) if verdicts else None,
                history=[_entry(entry, stream) for entry in history],
            )
        )
    return described


def _entry(entry: StoredEntry, stream: Stream) -> Entry:
    source = {name: getattr(stream, name) for name in ("model", "policy", "policy_version")}
    return Entry.model_validate(vars(entry) | source)


def read_assessments(connection: Connection, ids: Sequence[str]) -> dict[str, Assessment]:
    query = select(originals.c.case_id, originals.c.assessment).where(originals.c.case_id.in_(ids))
    return {
        row.case_id: Assessment.model_validate_json(row.assessment)
        for row in connection.execute(query)
    }


def get(connection: Connection, case_id: str, blind_for: str | None = None) -> Case:
    return describe(connection, [read_case(connection, case_id)], blind_for)[0]


def column_conditions(**wanted: str | bool | None) -> list[ColumnElement[bool]]:
    """Conditions on columns of `cases`. An empty value, as a form sends it, is no condition."""
    return [cases.c[name] == value for name, value in wanted.items() if value not in (None, "")]


def search(connection: Connection, wanted: Search, blind_for: str | None = None) -> CaseList:
    if wanted.cursor and not re.fullmatch(ID_PATTERN, wanted.cursor):
        raise OptionError("The cursor is not the `next` of a page.", code="invalid_cursor")
    queries = [_page_query(wanted, wanted.state)]
    if blind_for and wanted.state:
        # A disputed audit is closed to its first reviewer, and open to the others.
        own = cases.c.first_reviewer == blind_for
        queries.append(
            _page_query(wanted, "disputed").where(own if wanted.state == "closed" else ~own)
        )
    found = [StoredCase(*row) for query in queries for row in connection.execute(query)]
    page = sorted(found, key=lambda case: case.id, reverse=True)[: wanted.limit]
    return CaseList(
        items=describe(connection, page, blind_for),
        next=page[-1].id if len(found) > len(page) else None,
    )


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


def read_original(connection: Connection, case_id: str) -> Original:
    case = read_case(connection, case_id)
    content = connection.execute(select(originals.c.image).where(originals.c.case_id == case_id))
    stream = read_stream(connection, case.stream_id)
    return Original(content.scalar_one(), case.file_name, stream.intensity_range)


def remove(connection: Connection, outbox: Outbox, case_id: str) -> None:
    """Delete a case with its image, history and unsent webhooks."""
    case = read_case(connection, case_id, lock=True)
    connection.execute(delete(cases).where(cases.c.id == case_id))
    outbox.add(connection, "case.deleted", DeletedCase(id=case_id, revision=case.revision + 1))
    changes = CountChanges()
    changes.removed(case)
    if case.sampled:
        changes.left_the_sample(case)
    changes.write(connection)


def group(connection: Connection, name: str, model: str | None = None) -> Group:
    tallies = tables.group_tallies
    query = select(tallies).where(tallies.c.group_name == name, tallies.c.amount != 0)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for row in connection.execute(query.where(tallies.c.model == model) if model else query):
        counts[row.measure][row.label] += row.amount
    if not counts:
        raise NotFoundError("No image has been sent with that group.", code="unknown_group")
    by_class = counts["accepted"] + counts["reviewed"]
    without_class = {
        measure: counts[measure].total()
        for measure in ("none_of_these", "unusable", "open", "deleted")
    }
    return Group(
        name=name,
        images=by_class.total() + sum(without_class.values()),
        counts=dict(by_class.most_common()),
        accepted=counts["accepted"],
        reviewed=counts["reviewed"],
        open_audits=counts["open_audits"].total(),
        **without_class,
    )
