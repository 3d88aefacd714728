"""The files that pages and exports offer."""

import base64
import json
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from datetime import UTC, datetime
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel

from demur.core.labels import from_key, in_a_cell
from demur.core.tags import describe_tags
from demur.monitor.ledger.entries import LedgerEntry
from demur.review.schemas import Case, CaseList, Group, LoggedEvent, RecordedAnswer, RowFate
from demur.tables import Cell, csv_lines
from demur.tasks.task import Answer

# It tells Excel that the file is UTF-8.
BYTE_ORDER_MARK = "\ufeff"
CASE_COLUMNS = (
    *("case", "reference", "file", "group", "created_at", "model", "model_version", "policy"),
    *("state", "outcome", "label", "note", "reviewer", "decided_at", "opinion_seen", "value"),
    "tags",
)
COUNT_COLUMNS = ("group", "model", "outcome", "label", "images", "accepted", "reviewed")
ANSWER_COLUMNS = ("id", "reference", "group", "answered_at", "answer", "case", "truth")
RECORD_COLUMNS = (
    *("id", "created_at", "reference", "group", "tags", "image_sha256", "answer", "refer"),
    *("reasons", "model", "model_version", "policy", "policy_version", "score", "threshold"),
    *("guard", "audit_rate", "case", "state", "audit", "outcome", "truth", "result"),
)

Item = TypeVar("Item", bound=BaseModel)


class Page(Protocol[Item]):
    items: list[Item]
    next: str | None


class Columns(NamedTuple, Generic[Item]):
    names: Sequence[str]
    cells: Callable[[Item], Sequence[Cell]]


async def paged_file(
    name: str,
    form: Literal["csv", "jsonl"],
    columns: Columns[Item],
    read_page: Callable[[str | None], Awaitable[Page[Item]]],
) -> Response:
    """`read_page` takes a cursor. Only one page is in memory at a time."""

    def text(page: Page[Item]) -> str:
        if form == "csv":
            return csv_lines(map(columns.cells, page.items))
        return "".join(f"{item.model_dump_json()}\n" for item in page.items)

    async def lines(page: Page[Item]) -> AsyncIterator[str]:
        yield (BYTE_ORDER_MARK + csv_lines([columns.names]) if form == "csv" else "") + text(page)
        while page.next:
            page = await read_page(page.next)
            yield text(page)

    media_type = "text/csv" if form == "csv" else "application/x-ndjson"
    # The first page is read now, so that a failure can still be answered as one.
    return StreamingResponse(lines(await read_page(None)), 200, _saved_as(name, form), media_type)


async def verdicts_file(read_page: Callable[[str | None], Awaitable[CaseList]]) -> Response:
    return await paged_file("verdicts", "csv", Columns(CASE_COLUMNS, _case_row), read_page)


def counts_file(counts: Mapping[str, Group]) -> Response:
    """`counts` holds one group as each model saw it."""
    rows = [row for model, group in counts.items() for row in _count_rows(model, group)]
    text = BYTE_ORDER_MARK + csv_lines([COUNT_COLUMNS, *rows])
    return Response(text, 200, _saved_as("counts"), "text/csv")


async def answers_file(
    read_page: Callable[[LedgerEntry | None], Awaitable[list[LedgerEntry]]],
) -> Response:
    """`read_page` takes the last entry of the page before."""

    async def lines(page: list[LedgerEntry]) -> AsyncIterator[str]:
        yield BYTE_ORDER_MARK + csv_lines([ANSWER_COLUMNS])
        while page:
            yield csv_lines(map(_answer_row, page))
            page = await read_page(page[-1])

    return StreamingResponse(lines(await read_page(None)), 200, _saved_as("answers"), "text/csv")


def fates_address(rows: Iterable[RowFate]) -> str:
    """A link that holds the file itself, since nothing of an upload is stored."""
    table = [("where", "image", "fate", "detail"), *(dict(row).values() for row in rows)]
    content = base64.b64encode((BYTE_ORDER_MARK + csv_lines(table)).encode())
    return f"data:text/csv;base64,{content.decode()}"


def _answer_row(entry: LedgerEntry) -> list[Cell]:
    answered_at = datetime.fromtimestamp(entry.at, UTC).isoformat(timespec="seconds")
    # A mask would not fit in a cell.
    answer = (
        entry.answer if isinstance(entry.answer, float) else _truth_cell(from_key(entry.predicted))
    )
    return [
        *(entry.id, entry.reference, entry.group_name, answered_at, answer, entry.case_id),
        entry.outcome if entry.truth is None else _truth_cell(entry.truth),
    ]


def _truth_cell(truth: Answer) -> Cell:
    return in_a_cell(truth) if isinstance(truth, tuple) else truth


def _saved_as(name: str, suffix: str = "csv") -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}.{suffix}"'}


def _case_row(case: Case) -> list[Cell]:
    row: list[Cell] = [case.id, case.reference, case.file, case.group]
    row += [case.created_at.isoformat(timespec="seconds"), case.model.name, case.model.version]
    row += [case.policy, case.state]
    verdict = case.verdict
    if verdict:
        truth = _truth_cell(verdict.truth)
        label, value = (None, truth) if isinstance(truth, float) else (truth, None)
        row += [verdict.outcome, label, verdict.note, verdict.reviewer]
        row += [verdict.at.isoformat(timespec="seconds"), verdict.opinion_seen, value]
    row += [None] * (CASE_COLUMNS.index("tags") - len(row))
    return [*row, describe_tags(case.tags)]


def _count_rows(model: str, group: Group) -> Iterator[list[Cell]]:
    for label, images in group.counts.items():
        by_whom = group.accepted.get(label, 0), group.reviewed.get(label, 0)
        yield [group.name, model, "label", label, images, *by_whom]
    decided = group.without_class
    if decided:
        by_whom = decided.get("accepted", 0), decided.get("reviewed", 0)
        yield [group.name, model, "label", None, sum(by_whom), *by_whom]
    for outcome in ("none_of_these", "unusable", "open", "deleted"):
        images = getattr(group, outcome)
        if images:
            yield [group.name, model, outcome, None, images, None, None]


def _record_row(answer: RecordedAnswer) -> list[Cell]:
    def only_value(shown: Mapping[str, Answer]) -> Cell:
        return _truth_cell(next(iter(shown.values())))

    guard, verdict = answer.guard, answer.verdict
    return [
        *(answer.id, answer.created_at.isoformat(), answer.reference, answer.group),
        *(describe_tags(answer.tags), " ".join(answer.image_sha256), only_value(answer.answer)),
        *(answer.refer, " ".join(answer.reasons or ()), answer.model.name, answer.model.version),
        *(answer.policy, answer.policy_version, answer.score, answer.threshold),
        *((guard.state, guard.audit_rate) if guard else (None, None)),
        *(answer.case, answer.state, answer.audit),
        *((verdict.outcome, only_value(verdict.truth), verdict.result) if verdict else [None] * 3),
    ]


def _event_row(event: LoggedEvent) -> list[Cell]:
    details = json.dumps(event.details, ensure_ascii=False)
    what = (event.actor, event.action, event.model, event.subject, details)
    return [event.id, event.at.isoformat(), *what]


RECORD = Columns(RECORD_COLUMNS, _record_row)
EVENTS = Columns(tuple(LoggedEvent.model_fields), _event_row)
