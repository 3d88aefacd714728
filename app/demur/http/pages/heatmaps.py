"""The map that the review page lays over a case's image. It is made on request, and not stored."""

from functools import partial

from fastapi import APIRouter, Request, Response
from sqlalchemy import Connection

from demur.core.assessment import HEATMAP
from demur.core.errors import NotFoundError
from demur.http.dependencies import (
    ReviewDependency,
    Reviewer,
    ServiceDependency,
    needs,
    reservation_of,
)
from demur.http.limits import own_case_only
from demur.images import Pixels
from demur.images.heatmaps import colour_heatmaps
from demur.images.studies import side_on_sheet
from demur.review import cases, claims
from demur.tasks import AnyAssessment

LONGEST_SIDE = 1_024

router = APIRouter(include_in_schema=False, dependencies=[needs("review")])


@router.post("/review/cases/{id}/heatmap")
@own_case_only
async def show_heatmap(
    id: str,
    request: Request,
    review: ReviewDependency,
    service: ServiceDependency,
    reviewer: Reviewer,
) -> Response:
    reservation = reservation_of(request)

    def read_stored(connection: Connection) -> tuple[list[bytes], AnyAssessment]:
        files = cases.read_original(connection, id).files
        reservation.take(images=1, size=sum(map(len, files)))
        return files, cases.read_assessments(connection, [id])[id]

    files, reply = await review.read(read_stored)
    predictor = service.models.predictors.get(reply.model.name)
    if predictor is None or predictor.bundle.version != reply.model.version:
        raise NotFoundError(
            "The version of the model that answered is no longer served, and the map of another "
            "would mislead.",
            code="unknown_version",
        )
    predictor.input.check_extras([HEATMAP])

    def read(content: bytes) -> Pixels:
        with reservation.decoding(predictor.limits) as limits:
            pixels = predictor.input.read(content, limits)
        reservation.take(size=pixels.nbytes)
        return pixels

    maps, side = [], side_on_sheet(len(files), LONGEST_SIDE)
    for file in files:
        pixels = await service.workers.run(partial(read, file), reservation.has_left)
        maps.append(await service.pipeline.heatmap(predictor, reply, pixels, side, reservation))
    await review.write(lambda connection: claims.look_at_opinion(connection, id, reviewer))
    picture = await service.workers.run(lambda: colour_heatmaps(maps, LONGEST_SIDE))
    return Response(picture, media_type="image/png")
