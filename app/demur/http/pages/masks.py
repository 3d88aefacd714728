"""Masks for the review page's editor, and for people to download. Nothing here is stored."""

import asyncio
import base64
import io
from typing import Annotated
from zipfile import ZipFile

from fastapi import APIRouter, Request, Response
from pydantic import Base64Bytes, Field, TypeAdapter, ValidationError

from demur.core.errors import OptionError
from demur.core.text import Storable
from demur.http.bodies import verdict_body
from demur.http.dependencies import ReviewDependency, needs, reservation_of
from demur.http.limits import own_case_only, same_for_all
from demur.http.routes.cases import get_mask
from demur.images.masks import colour_mask
from demur.review import cases, verdicts
from demur.review.schemas import Verdict
from demur.serving.verdicts import judge_verdict
from demur.tasks import task_of

NAMED_FILES = TypeAdapter(dict[Annotated[Storable, Field(pattern=r"^[^/\\]{1,300}$")], Base64Bytes])

router = APIRouter(include_in_schema=False)


@router.get("/review/cases/{id}/empty-mask", dependencies=[needs("review")])
@own_case_only
async def get_empty_mask(id: str, review: ReviewDependency) -> Response:
    """What the editor starts from. It tells nothing of the model's opinion."""
    case = await review.read(lambda connection: cases.get(connection, id))
    assert case.assessment
    task = task_of(case.assessment)
    return _png(await asyncio.to_thread(task.blank_picture, case.assessment))


@router.post("/review/cases/{id}/mask", dependencies=[needs("review")])
@own_case_only
async def check_mask(id: str, request: Request, review: ReviewDependency) -> Response:
    """A reviewer's file as it would be stored. A browser cannot read a palette's numbers."""
    verdict = Verdict(mask=base64.b64encode(await verdict_body(request)).decode())
    answer = await review.read(lambda connection: verdicts.read_answer(connection, id))
    judged = await judge_verdict(reservation_of(request), answer, verdict)
    return _png(judged.attachment or "")


@router.get("/review/cases/{id}/mask", dependencies=[needs("review")])
@own_case_only
async def download_mask(
    id: str, request: Request, review: ReviewDependency, revision: int | None = None
) -> Response:
    """A verdict's mask, in colours."""
    grey = await get_mask(id, request, review, revision)
    coloured = _png(await asyncio.to_thread(colour_mask, base64.b64encode(grey.body).decode()))
    coloured.headers["Content-Disposition"] = grey.headers["Content-Disposition"]
    return coloured


@router.post("/masks.zip", dependencies=[needs("predict")])
@same_for_all
async def pack_masks(request: Request) -> Response:
    """The upload page's masks as one file. Only the page has them all, so it sends them."""
    try:
        files = NAMED_FILES.validate_json(await verdict_body(request))
    except ValidationError as error:
        raise OptionError("Send base64 files by name.", code="invalid_request") from error
    return Response(await asyncio.to_thread(_zipped, files), media_type="application/zip")


def _zipped(files: dict[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with ZipFile(packed, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def _png(mask: str) -> Response:
    return Response(base64.b64decode(mask), media_type="image/png")
