"""`/v1/cases` and `/v1/groups`: finding out what became of an image."""

import asyncio
import io
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy import Connection
from starlette.convertors import PathConvertor, register_url_convertor

from demur.api.callers import blind_for, needs
from demur.api.problems import problem_responses
from demur.api.service import ReviewDependency, ServiceDependency
from demur.api.serving.backlog import Reservation, reservation_of
from demur.api.serving.reply_size import reserve_page
from demur.errors import ForbiddenError
from demur.images import ImageLimits, read_preview
from demur.images.file_types import file_type
from demur.review import cases, groups, search
from demur.schemas.cases import Case, CaseList, Group, Search
from demur.schemas.text import Storable, Tag

router = APIRouter(
    prefix="/v1", tags=["Cases"], responses=problem_responses(401, 403, 404, 422, 503)
)

READERS = [needs("predict", "review")]
IMAGE = {"content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}


@router.get("/cases", summary="Search the cases", dependencies=READERS)
async def list_cases(
    request: Request,
    review: ReviewDependency,
    service: ServiceDependency,
    wanted: Annotated[Search, Query()],
) -> CaseList:
    reviewer = blind_for(request)
    if reviewer and (wanted.audit is not None or wanted.state == "disputed"):
        raise ForbiddenError("A reviewer may not tell audits from other cases.")
    limit = reserve_page(reservation_of(request), service.models.predictors.values(), wanted.limit)
    wanted = wanted.model_copy(update={"limit": limit})
    return await review.read(lambda connection: search.find_cases(connection, wanted, reviewer))


@router.get("/cases/{id}", summary="Read a case and its verdict", dependencies=READERS)
async def get_case(id: str, request: Request, review: ReviewDependency) -> Case:
    return await review.read(lambda connection: cases.get(connection, id, blind_for(request)))


@router.delete(
    "/cases/{id}", summary="Delete a case and its image", status_code=204, dependencies=[needs()]
)
async def delete_case(id: str, review: ReviewDependency) -> None:
    await review.write(lambda connection: cases.remove(connection, review.outbox, id))
    await asyncio.to_thread(review.database.scrub)


async def _read_original(id: str, request: Request, review: ReviewDependency) -> cases.Original:
    def read(connection: Connection) -> cases.Original:
        original = cases.read_original(connection, id)
        # Reserved before this thread can read another, so that files cannot pile up uncounted.
        reservation_of(request).take(size=len(original.content))
        return original

    return await review.read(read)


@router.get(
    "/cases/{id}/image",
    summary="Download the original file",
    dependencies=[needs("review")],
    response_class=Response,
    responses={200: IMAGE},
)
async def get_image(id: str, request: Request, review: ReviewDependency) -> Response:
    original = await _read_original(id, request, review)
    suffix, media_type = file_type(original.content)
    name = original.file_name or id + suffix
    # What is saved must not be a program just because the sender named it like one.
    if not name.lower().endswith((suffix, ".jpeg", ".tif")):
        name += suffix
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    return Response(original.content, 200, {"Content-Disposition": disposition}, media_type)


@router.get(
    "/cases/{id}/preview",
    summary="See the image in a format that browsers show",
    dependencies=[needs("review")],
    response_class=Response,
    responses={200: IMAGE},
)
async def get_preview(
    id: str,
    request: Request,
    review: ReviewDependency,
    service: ServiceDependency,
    side: Annotated[int, Query(ge=16, le=16_384, description="The most pixels a side.")] = 2_048,
) -> Response:
    original, reservation = await _read_original(id, request, review), reservation_of(request)
    return await service.workers.run(
        lambda: _preview(original, side, reservation), reservation.has_left
    )


def _preview(original: cases.Original, side: int, reservation: Reservation) -> Response:
    # The file was within the limits when it came, and lowering them must not hide it.
    with reservation.decoding(ImageLimits(float("inf"), float("inf"))) as unlimited:
        picture = read_preview(original.content, side, original.intensity_range, unlimited)
        buffer = io.BytesIO()
        if file_type(original.content).suffix == ".jpg" and max(picture.size) > 512:
            picture.save(buffer, "JPEG", quality=95, subsampling=0)
            return Response(buffer.getvalue(), media_type="image/jpeg")
        picture.save(buffer, "PNG", compress_level=1)
        return Response(buffer.getvalue(), media_type="image/png")


class _AnyText(PathConvertor):
    """Starlette's own `path` stops at a line break, which a group's name may hold."""

    regex = r"[\s\S]*"


register_url_convertor("path", _AnyText())


@router.get("/groups/{name:path}", summary="Count a group's final classes", dependencies=READERS)
async def get_group(name: Tag, review: ReviewDependency, model: Storable | None = None) -> Group:
    return await review.read(lambda connection: groups.read_group(connection, name, model))
