"""Holding a model, resuming it, and finding the answers that went out before."""

from fastapi import APIRouter, Request, Response
from sqlalchemy import Connection

from demur.core.errors import NotFoundError
from demur.core.tags import describe_part
from demur.http.bodies import SmallBodyRoute
from demur.http.dependencies import Part, ServiceDependency, caller_of, limit_of, needs
from demur.http.limits import within_limit
from demur.http.pages.downloads import answers_file
from demur.http.problems import problem_responses
from demur.monitor.guard import holds
from demur.monitor.schemas import Hold, HoldReport, HoldRequest
from demur.review import recall
from demur.serving.service import Service

router = APIRouter(
    prefix="/v1/models/{name}/hold",
    tags=["Holds"],
    dependencies=[needs()],
    responses=problem_responses(400, 401, 403, 404, 408, 409, 413, 422, 503),
    route_class=SmallBodyRoute,
)


@router.post("", summary="Refer every image until the model is resumed")
@within_limit
async def hold(
    name: str,
    request: Request,
    service: ServiceDependency,
    asked: HoldRequest | None = None,
    part: Part = "",
) -> HoldReport:
    """This replica obeys before it replies, and the others within two seconds."""
    model, by = service.models.get(name).name, caller_of(request).name
    wanted = asked or HoldRequest()

    def work(connection: Connection) -> None:
        holds.hold(connection, model, by, wanted.note, wanted.since, part)

    await service.review.change_holds(work)
    return await get_hold(name, request, service, part)


@router.delete("", summary="Let the model answer alone again", status_code=204)
@within_limit
async def resume(name: str, request: Request, service: ServiceDependency, part: Part = "") -> None:
    bundle, by = service.models.get(name).bundle, caller_of(request).name
    await service.review.change_holds(lambda connection: holds.resume(connection, bundle, by, part))


@router.get("", summary="See why a model is held, and since when it was in trouble")
@within_limit
async def get_hold(
    name: str, request: Request, service: ServiceDependency, part: Part = ""
) -> HoldReport:
    placed = _hold_of(name, service, part).within(limit_of(request))
    return await service.review.read(lambda connection: recall.report(connection, placed))


@router.get(
    "/answers.csv",
    summary="List the answers that went out alone since the trouble began",
    response_class=Response,
    responses={200: {"content": {"text/csv": {"schema": {"type": "string"}}}}},
)
@within_limit
async def get_answers(
    name: str, request: Request, service: ServiceDependency, part: Part = ""
) -> Response:
    placed = _hold_of(name, service, part).within(limit_of(request))
    return await answers_file(
        lambda last: service.review.read(
            lambda connection: recall.read_answers(connection, placed, last)
        )
    )


def _hold_of(name: str, service: Service, part: str) -> Hold:
    placed = service.review.guards.hold_on(service.models.get(name).name, part)
    if placed is None:
        which = f" for {describe_part(part)}" if part else ""
        raise NotFoundError(f"'{name}' is not held{which}.", code="not_held")
    return placed
