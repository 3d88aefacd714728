"""What a reviewer does to a case: claim it, answer it, hand it back."""

from functools import partial

from fastapi import APIRouter, Request
from sqlalchemy import Connection

from demur.http.bodies import SmallBodyRoute, VerdictRoute
from demur.http.dependencies import (
    ReviewDependency,
    Reviewer,
    blind_for,
    caller_of,
    limit_of,
    needs,
    part_for,
    reservation_of,
)
from demur.http.limits import own_case_only, within_limit
from demur.http.logged_requests import log_as
from demur.http.problems import problem_responses
from demur.review import cases, claims, verdicts
from demur.review.schemas import Case, Change, Claim, ClaimRequest, Verdict
from demur.review.stored_cases import require_within
from demur.serving.verdicts import judge_verdict
from demur.tasks import AnyOpinion

router = APIRouter(
    prefix="/v1/cases",
    tags=["Reviewing"],
    dependencies=[needs("review")],
    responses=problem_responses(400, 401, 403, 404, 408, 409, 413, 422, 503),
    route_class=SmallBodyRoute,
)


@router.post("/claim", summary="Take the next case, for a while")
@within_limit
async def claim(
    request: Request,
    review: ReviewDependency,
    reviewer: Reviewer,
    wanted: ClaimRequest | None = None,
) -> Claim:
    asked, settings = wanted or ClaimRequest(), review.settings
    asked = asked.model_copy(update={"tag": part_for(request, asked.tag)})
    if asked.case and limit_of(request):
        await review.read(partial(require_within, case_id=asked.case, part=limit_of(request)))
    made = await review.write(
        lambda connection: claims.claim(
            connection, asked, reviewer, settings.lease_seconds, settings.readers
        )
    )
    if made.case:
        log_as(request, "case.opened", made.case.id)
    return made


@router.post("/{id}/release", summary="Hand a case back unanswered", status_code=204)
@own_case_only
async def release(id: str, review: ReviewDependency, reviewer: Reviewer) -> None:
    await review.write(lambda connection: claims.release(connection, id, reviewer))


@router.post("/{id}/opinion", summary="See what the model thought")
@own_case_only
async def reveal_opinion(id: str, review: ReviewDependency, reviewer: Reviewer) -> AnyOpinion:
    """Your later verdicts on this case record that you saw it."""
    readers = review.settings.readers
    return await review.write(
        lambda connection: claims.reveal_opinion(connection, id, reviewer, readers)
    )


@own_case_only
async def give_verdict(
    id: str, verdict: Verdict, request: Request, review: ReviewDependency, reviewer: Reviewer
) -> Case:
    answer = await review.read(lambda connection: verdicts.read_answer(connection, id))
    judged = await judge_verdict(reservation_of(request), answer, verdict)

    def work(connection: Connection) -> Case:
        readers = review.settings.readers
        case = verdicts.give(
            connection, review.outbox, id, verdict, reviewer, judged, readers=readers
        )
        return cases.describe(connection, [case], blind_for(request))[0]

    return await review.write(work)


router.add_api_route(
    "/{id}/verdict",
    give_verdict,
    methods=["POST"],
    summary="Give or correct a verdict",
    route_class_override=VerdictRoute,
)


@router.post("/{id}/undo", summary="Take back the verdict that holds")
@own_case_only
async def undo(
    id: str,
    request: Request,
    review: ReviewDependency,
    reviewer: Reviewer,
    change: Change | None = None,
) -> Case:
    def work(connection: Connection) -> Case:
        case = verdicts.undo(
            connection,
            review.outbox,
            id,
            change or Change(),
            reviewer,
            lease_seconds=review.settings.lease_seconds,
            is_admin=caller_of(request).may(),
        )
        return cases.describe(connection, [case], blind_for(request))[0]

    return await review.write(work)
