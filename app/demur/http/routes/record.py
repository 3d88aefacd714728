"""The record of answers, the log of events, the auditor's report, and erasure."""

import time
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from demur.core.errors import OptionError
from demur.core.stats import STATUS_WORDS
from demur.core.text import Tag
from demur.http.dependencies import (
    Part,
    ReviewDependency,
    ServiceDependency,
    limit_of,
    needs,
    part_for,
)
from demur.http.limits import within_limit
from demur.http.logged_requests import actor_of, log_as
from demur.http.pages import downloads
from demur.http.problems import problem_responses
from demur.http.rendering import TEMPLATES
from demur.http.routes.stats import USUAL_DAYS
from demur.monitor.ledger.counts import DAY
from demur.review import audit_report, record
from demur.review.schemas import (
    AnswerList,
    AnswerSearch,
    Erasure,
    EventList,
    EventSearch,
    RecordedAnswer,
)
from demur.serving.erasing import erase

router = APIRouter(
    prefix="/v1", tags=["The record"], responses=problem_responses(401, 403, 404, 422, 503)
)

# An answer shows the model's opinion, and whether its case is an audit. So no reviewer reads one.
NO_REVIEWER = [needs("predict")]
EXPORTED_AT_ONCE = 500
TEXT = {"schema": {"type": "string"}}
EXPORTS = {"content": {"text/csv": TEXT, "application/x-ndjson": TEXT}}
Format = Annotated[
    Literal["json", "csv", "jsonl"],
    Field(description="`json` gives a page. The others give all that match, as a file."),
]
Day = Annotated[date | None, Query(description="A day in UTC, which is included.")]


class AnswerQuery(AnswerSearch):
    format: Format = "json"


class EventQuery(EventSearch):
    format: Format = "json"


@router.get(
    "/answers",
    summary="Search or export the answers",
    dependencies=NO_REVIEWER,
    response_model=AnswerList,
    responses={200: EXPORTS},
)
@within_limit
async def list_answers(
    request: Request, review: ReviewDependency, wanted: Annotated[AnswerQuery, Query()]
) -> AnswerList | Response:
    wanted = wanted.model_copy(update={"tag": [part_for(request, wanted.tag)]})
    if wanted.format == "json":
        return await review.read(partial(record.find_answers, wanted=wanted))
    log_as(request, "answers.exported")

    async def read_page(cursor: str | None) -> AnswerList:
        page = {"cursor": cursor or wanted.cursor, "limit": EXPORTED_AT_ONCE}
        return await review.read(
            partial(record.find_answers, wanted=wanted.model_copy(update=page))
        )

    return await downloads.paged_file("answers", wanted.format, downloads.RECORD, read_page)


@router.get("/answers/{id}", summary="Read an answer back", dependencies=NO_REVIEWER)
@within_limit
async def get_answer(id: str, request: Request, review: ReviewDependency) -> RecordedAnswer:
    """`id` is that of the reply, or of its case."""
    return await review.read(partial(record.get_answer, answer_id=id, part=limit_of(request)))


@router.delete("/answers", summary="Erase the answers with a reference", dependencies=[needs()])
@within_limit
async def erase_answers(
    request: Request,
    review: ReviewDependency,
    reference: Annotated[Tag, Query(min_length=1)],
    group: Annotated[Tag | None, Query(min_length=1, description="Only in this group.")] = None,
    part: Part = "",
) -> Erasure:
    """With their cases, images and stored replies. The counts stay, without the name."""
    wanted = AnswerSearch(reference=reference, group=group, tag=[part])
    return await erase(review, wanted, actor_of(request))


@router.delete("/groups/{name:path}", summary="Erase a group", dependencies=[needs()])
@within_limit
async def erase_group(
    name: Tag, request: Request, review: ReviewDependency, part: Part = ""
) -> Erasure:
    """Its answers, cases, images and stored replies, and its name. The counts stay."""
    if not name:
        raise OptionError("Name the group to erase.", code="invalid_request")
    return await erase(review, AnswerSearch(group=name, tag=[part]), actor_of(request))


@router.get(
    "/events",
    summary="Search or export the log",
    dependencies=[needs()],
    response_model=EventList,
    responses={200: EXPORTS},
)
async def list_events(
    request: Request, review: ReviewDependency, wanted: Annotated[EventQuery, Query()]
) -> EventList | Response:
    await review.catch_up_log()
    if wanted.format == "json":
        return await review.read(partial(record.find_events, wanted=wanted))
    log_as(request, "events.exported")

    async def read_page(cursor: str | None) -> EventList:
        page = {"cursor": cursor or wanted.cursor, "limit": EXPORTED_AT_ONCE}
        return await review.read(partial(record.find_events, wanted=wanted.model_copy(update=page)))

    return await downloads.paged_file("events", wanted.format, downloads.EVENTS, read_page)


@router.get(
    "/audit-report",
    summary="Download a period as one report",
    dependencies=[needs()],
    response_class=Response,
    responses={200: {"content": {"text/html": TEXT}}},
)
async def get_audit_report(
    request: Request,
    review: ReviewDependency,
    service: ServiceDependency,
    first: Day = None,
    last: Day = None,
) -> Response:
    """One HTML file that names no reference, group or file. Default: the last 30 days."""
    today = datetime.fromtimestamp(time.time(), UTC).date()
    first, last = first or today - timedelta(USUAL_DAYS - 1), last or today
    if last < first:
        raise OptionError("The last day is before the first.", code="invalid_request")
    since, until = (
        int(datetime(*day.timetuple()[:3], tzinfo=UTC).timestamp()) for day in (first, last)
    )
    served = service.models.predictors
    prices = {name: each.bundle.prices for name, each in served.items() if each.bundle.prices}
    period = partial(audit_report.gather, since=since, until=until + DAY)
    await review.catch_up_log()
    found = await review.read(partial(period, readers=review.settings.readers, prices=prices))
    page = TEMPLATES.get_template("audit_report.html").render(
        first=first,
        last=last,
        now=time.time(),
        by=actor_of(request),
        settings=review.settings,
        prices=prices,
        status_words=STATUS_WORDS,
        **found,
    )
    disposition = f'attachment; filename="demur-{first}-to-{last}.html"'
    return Response(page, 200, {"Content-Disposition": disposition}, "text/html")
