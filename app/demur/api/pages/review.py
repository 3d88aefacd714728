"""`/review`, where cases get their verdicts, and `/review/cases`, where they are found."""

from contextlib import suppress
from typing import Annotated, Literal
from urllib.parse import unquote

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse
from sqlalchemy import Connection

from demur.api.callers import caller_of, needs
from demur.api.service import ReviewDependency
from demur.errors import NotFoundError
from demur.monitor.streams import read_streams
from demur.review import cases
from demur.schemas.cases import MOST_SKIPPED, CaseList, Group, Search
from demur.schemas.text import NOTE_LENGTH, Tag, repaired
from demur.web import render

router = APIRouter(include_in_schema=False, dependencies=[needs("review")])


@router.get("/review")
async def show_review(request: Request, review: ReviewDependency) -> HTMLResponse:
    streams = (await review.read(read_streams)).values()
    return render(
        request,
        "review.html",
        models=sorted({stream.model.name for stream in streams}),
        classes=sorted({label for stream in streams for label in stream.classes}),
        note_length=NOTE_LENGTH,
        most_skipped=MOST_SKIPPED,
    )


@router.get("/review/cases")
async def find_cases(
    request: Request,
    review: ReviewDependency,
    reference: Annotated[Tag, Query()] = "",
    group: Annotated[Tag, Query()] = "",
    state: Literal["", "open", "closed"] = "",
    cursor: str | None = None,
) -> HTMLResponse:
    wanted = Search(reference=reference, group=group, state=state or None, cursor=cursor)

    def work(connection: Connection) -> tuple[CaseList, Group | None]:
        # Blind even for an admin, who may be about to review these.
        found = cases.search(connection, wanted, blind_for=_reviewer_name(request))
        with suppress(NotFoundError):
            return found, cases.group(connection, group) if group else None
        return found, None

    found, counted = await review.read(work)
    filters = {"reference": reference, "group": group, "state": state}
    return render(request, "cases.html", found=found, group=counted, filters=filters)


def _reviewer_name(request: Request) -> str:
    """The key's name or, on a service without keys, the name chosen in this browser."""
    caller, chosen = caller_of(request), request.cookies.get("demur_reviewer")
    return repaired(unquote(chosen)) if chosen and caller.by == "open" else caller.name
