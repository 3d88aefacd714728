"""`/review`, where cases get their verdicts, and `/review/cases`, where they are found."""

from collections.abc import Awaitable
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse, Response
from sqlalchemy import Connection

from demur.core.errors import NotFoundError
from demur.core.tags import single_tags
from demur.core.text import FILE_NAME_LENGTH, NOTE_LENGTH, Storable, Tag, repaired
from demur.http.dependencies import Part, ReviewDependency, caller_of, limit_of, needs
from demur.http.limits import within_limit
from demur.http.pages import downloads
from demur.http.rendering import render
from demur.monitor.ledger.streams import read_streams
from demur.review import search
from demur.review.schemas import MOST_SKIPPED, CaseList, Group, Search

MOST_GROUPS_OFFERED = 30
CASES_READ_AT_ONCE = 500

NamePart = Annotated[Storable, Query(max_length=FILE_NAME_LENGTH)]
StateFilter = Literal["", "open", "closed"]

router = APIRouter(include_in_schema=False, dependencies=[needs("review")])


@router.get("/review")
@within_limit
async def show_review(
    request: Request,
    review: ReviewDependency,
    reference: Annotated[Tag, Query()] = "",
    group: Annotated[Tag, Query()] = "",
) -> HTMLResponse:
    limit = limit_of(request)

    def work(connection: Connection) -> dict[str, Any]:
        streams = read_streams(connection, within=limit).values()
        unknown = None
        if group and not search.models_of(connection, group, limit):
            unknown = ("group", group)
        elif (
            reference
            and not search.find_cases(connection, Search(reference=reference, tag=[limit])).items
        ):
            unknown = ("reference", reference)
        return {
            "models": sorted({stream.model.name for stream in streams}),
            "classes": sorted({label for stream in streams for label in stream.labels}),
            "known_tags": single_tags(stream.part for stream in streams),
            "served_tasks": sorted({stream.task for stream in streams}),
            "unknown_filter": unknown,
        }

    limits = {"note_length": NOTE_LENGTH, "most_skipped": MOST_SKIPPED}
    return render(request, "review.html", 200, group=group, **limits, **await review.read(work))


@router.get("/review/cases")
@within_limit
async def find_cases(
    request: Request,
    review: ReviewDependency,
    reference: NamePart = "",
    group: Annotated[Tag, Query()] = "",
    part: Part = "",
    state: StateFilter = "",
    cursor: str | None = None,
) -> HTMLResponse:
    group, limit = group if group.strip() else "", limit_of(request)

    def work(connection: Connection) -> dict[str, Any]:
        names = (
            search.find_group_names(connection, group, MOST_GROUPS_OFFERED, limit) if group else []
        )
        if group and len(names) != 1:
            return {"found": CaseList(items=[], next=None), "counts": {}, "group_names": names}
        name = names[0] if names else ""
        wanted = Search(group=name, tag=single_tags([part]), state=state or None, cursor=cursor)
        # Blind even for an admin, who may be about to review these.
        found = search.find_cases(connection, wanted, _reviewer_name(request), reference.strip())
        return {"found": found, "counts": _counts(connection, name, limit), "group_names": names}

    filters = {"reference": reference, "group": group, "state": state}
    if part != limit:
        filters["tag"] = part
    streams = await review.read(lambda connection: read_streams(connection, within=limit))
    known_tags = single_tags(stream.part for stream in streams.values())
    found = await review.read(work)
    return render(request, "cases.html", filters=filters, known_tags=known_tags, **found)


@router.get("/review/verdicts.csv")
@within_limit
async def download_verdicts(
    request: Request,
    review: ReviewDependency,
    reference: NamePart = "",
    group: Annotated[Tag, Query()] = "",
    part: Part = "",
    state: StateFilter = "",
) -> Response:
    """Every case that the list would show, and as blind. `group` is the exact name."""
    reviewer, name_part = _reviewer_name(request), reference.strip()

    def read_page(cursor: str | None) -> Awaitable[CaseList]:
        wanted = Search(
            group=group,
            tag=single_tags([part]),
            state=state or None,
            cursor=cursor,
            limit=CASES_READ_AT_ONCE,
        )
        return review.read(
            lambda connection: search.find_cases(connection, wanted, reviewer, name_part)
        )

    return await downloads.verdicts_file(read_page)


@router.get("/review/counts.csv")
@within_limit
async def download_counts(
    request: Request, review: ReviewDependency, group: Annotated[Tag, Query()]
) -> Response:
    counts = await review.read(lambda connection: _counts(connection, group, limit_of(request)))
    if not counts:
        raise NotFoundError("No image has been sent with that group.", code="unknown_group")
    return downloads.counts_file(counts)


def _counts(connection: Connection, group: str, limit: str) -> dict[str, Group]:
    """Each model is counted apart, since several may have seen the same images.

    Blind even for an admin, who may be about to review these.
    """
    models = search.models_of(connection, group, limit)
    return {
        model: search.read_group(connection, group, model, blind=True, part=limit)
        for model in models
    }


def _reviewer_name(request: Request) -> str:
    """The key's name or, on a service without keys, the name chosen in this browser."""
    caller, chosen = caller_of(request), request.cookies.get("demur_reviewer")
    return repaired(unquote(chosen)) if chosen and caller.by == "open" else caller.name
