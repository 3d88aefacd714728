"""`/v1/cases` and `/v1/groups`: finding out what became of an image."""

import base64
import io
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy import Connection
from starlette.convertors import PathConvertor, register_url_convertor

from demur.core.errors import ForbiddenError, OptionError
from demur.core.text import Storable, Tag
from demur.http.dependencies import (
    ReviewDependency,
    ServiceDependency,
    blind_for,
    limit_of,
    needs,
    part_for,
    reservation_of,
)
from demur.http.limits import own_case_only, within_limit
from demur.http.logged_requests import actor_of
from demur.http.problems import problem_responses
from demur.images import ImageLimits, IntensityRange
from demur.images.reader import file_type
from demur.images.studies import LONGEST_SHEET
from demur.review import cases, search
from demur.review.schemas import Case, CaseList, CaseSearch, Group
from demur.serving.capacity import Reservation
from demur.serving.erasing import erase_case
from demur.serving.reply_size import reserve_page

router = APIRouter(
    prefix="/v1", tags=["Cases"], responses=problem_responses(401, 403, 404, 422, 503)
)

READERS = [needs("predict", "review")]
# The limits keep the scaling within 32-bit floats.
NARROWEST_WINDOW = 1e-12
Level = Annotated[float | None, Query(ge=-1e12, le=1e12, description="An end of the window.")]
STUDY_FILE = (".zip", "application/zip")
# Of a study's preview: its pictures, the sheet, and that as a file.
SHEET_BYTES_A_PIXEL = 10
IMAGE = {"content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}


@router.get("/cases", summary="Search the cases", dependencies=READERS)
@within_limit
async def list_cases(
    request: Request,
    review: ReviewDependency,
    service: ServiceDependency,
    wanted: Annotated[CaseSearch, Query()],
) -> CaseList:
    reviewer = blind_for(request)
    is_telling = wanted.audit is not None or wanted.changed_within is not None
    if reviewer and (is_telling or wanted.state == "disputed"):
        raise ForbiddenError("A reviewer may not tell audits from other cases.")
    limit = reserve_page(reservation_of(request), service.models.predictors.values(), wanted.limit)
    wanted = wanted.model_copy(update={"limit": limit, "tag": [part_for(request, wanted.tag)]})
    return await review.read(lambda connection: search.find_cases(connection, wanted, reviewer))


@router.get("/cases/{id}", summary="Read a case and its verdict", dependencies=READERS)
@own_case_only
async def get_case(id: str, request: Request, review: ReviewDependency) -> Case:
    return await review.read(lambda connection: cases.get(connection, id, blind_for(request)))


@router.delete(
    "/cases/{id}", summary="Delete a case and its image", status_code=204, dependencies=[needs()]
)
@own_case_only
async def delete_case(id: str, request: Request, review: ReviewDependency) -> None:
    await erase_case(review, id, actor_of(request))


async def _read_original(id: str, request: Request, review: ReviewDependency) -> cases.Original:
    def read(connection: Connection) -> cases.Original:
        original = cases.read_original(connection, id)
        # Reserved before this thread can read another, so that files cannot pile up uncounted.
        reservation_of(request).take(size=len(original.content))
        return original

    return await review.read(read)


@router.get(
    "/cases/{id}/image",
    summary="Download the original file, or those of a study as a ZIP file",
    dependencies=[needs("review")],
    response_class=Response,
    responses={200: IMAGE},
)
@own_case_only
async def get_image(id: str, request: Request, review: ReviewDependency) -> Response:
    original = await _read_original(id, request, review)
    suffix, media_type = STUDY_FILE if original.study_size else file_type(original.content)
    name = original.file_name or id + suffix
    # What is saved must not be a program just because the sender named it like one.
    if not name.lower().endswith((suffix, ".jpeg", ".tif")):
        name += suffix
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    return Response(original.content, 200, {"Content-Disposition": disposition}, media_type)


@router.get(
    "/cases/{id}/mask",
    summary="Download a verdict's mask",
    dependencies=READERS,
    response_class=Response,
    responses={200: IMAGE},
)
@own_case_only
async def get_mask(
    id: str,
    request: Request,
    review: ReviewDependency,
    revision: Annotated[int | None, Query(description="Default: the verdict that holds.")] = None,
) -> Response:
    """A grey PNG of class numbers, counted from 0, in which 255 marks pixels that do not count."""
    reviewer = blind_for(request)
    mask = await review.read(lambda connection: cases.read_mask(connection, id, revision, reviewer))
    disposition = f'attachment; filename="{id}-mask.png"'
    return Response(base64.b64decode(mask), 200, {"Content-Disposition": disposition}, "image/png")


@router.get(
    "/cases/{id}/preview",
    summary="See the image in a format that browsers show",
    dependencies=[needs("review")],
    response_class=Response,
    responses={200: IMAGE},
)
@own_case_only
async def get_preview(
    id: str,
    request: Request,
    review: ReviewDependency,
    service: ServiceDependency,
    side: Annotated[int, Query(ge=16, le=16_384, description="The most pixels a side.")] = 2_048,
    low: Level = None,
    high: Level = None,
) -> Response:
    """For an image of more than 8 bits, `low` and `high` are the values at the two ends of grey.

    Its reply has its own lowest and highest value in `X-Image-Values`, and the ends that were
    used in `X-Image-Window`.
    """
    window = None
    if low is not None or high is not None:
        if low is None or high is None or high - low < NARROWEST_WINDOW:
            raise OptionError("Give both low and high, with low the lower.", code="invalid_request")
        window = low, high
    original, reservation = await _read_original(id, request, review), reservation_of(request)
    return await service.workers.run(
        lambda: _preview(original, side, window, reservation), reservation.has_left
    )


def _preview(
    original: cases.Original, side: int, window: IntensityRange | None, reservation: Reservation
) -> Response:
    if original.study_size:
        sheet = SHEET_BYTES_A_PIXEL * min(side, LONGEST_SHEET) ** 2
        reservation.take(size=len(original.content) + sheet)
    # The file was within the limits when it came, and lowering them must not hide it.
    with reservation.decoding(ImageLimits(float("inf"), float("inf"))) as unlimited:
        shown = original.preview(side, unlimited, window)
        picture, buffer = shown.image, io.BytesIO()
        if (
            all(file_type(file).suffix == ".jpg" for file in original.files)
            and max(picture.size) > 512
        ):
            picture.save(buffer, "JPEG", quality=95, subsampling=0)
            return Response(buffer.getvalue(), media_type="image/jpeg")
        picture.save(buffer, "PNG", compress_level=1)
        ranges = {"X-Image-Values": shown.values, "X-Image-Window": shown.window}
        headers = {name: f"{ends[0]},{ends[1]}" for name, ends in ranges.items() if ends}
        return Response(buffer.getvalue(), 200, headers, "image/png")


class _AnyText(PathConvertor):
    """Starlette's own `path` stops at a line break, which a group's name may hold."""

    regex = r"[\s\S]*"


register_url_convertor("path", _AnyText())


@router.get("/groups/{name:path}", summary="Count a group's final classes", dependencies=READERS)
@within_limit
async def get_group(
    name: Tag, request: Request, review: ReviewDependency, model: Storable | None = None
) -> Group:
    """For a reviewer, open audits are among the `open` cases, and in no class."""
    blind = blind_for(request) is not None
    return await review.read(
        lambda connection: search.read_group(
            connection, name, model, blind=blind, part=limit_of(request)
        )
    )
