"""`/v1/stats`: audit results, drift and the reviewers' workload."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from sqlalchemy import Connection

from demur.core.text import Storable
from demur.http.dependencies import Part, ReviewDependency, ServiceDependency, limit_of, needs
from demur.http.limits import within_limit
from demur.http.problems import problem_responses
from demur.monitor import overview
from demur.monitor.schemas import Deliveries, Stats
from demur.review.stored_cases import read_backlog
from demur.serving.service import Service

router = APIRouter(
    prefix="/v1", tags=["Monitoring"], responses=problem_responses(401, 403, 404, 422, 503)
)

MOST_DAYS = 3_660
Days = Annotated[int, Query(ge=1, le=MOST_DAYS, description="Whole days in UTC, today included.")]
USUAL_DAYS = 30
NO_DELIVERIES = Deliveries(waiting=0, last_error=None, given_up=0)


@router.get("/stats", summary="Audits, drift and workload", dependencies=[needs("review")])
@within_limit
async def get_stats(
    request: Request,
    review: ReviewDependency,
    service: ServiceDependency,
    days: Days = USUAL_DAYS,
    model: Storable | None = None,
    part: Part = "",
) -> Stats:
    return await read_stats(service, days, model, part, is_limited=bool(limit_of(request)))


async def read_stats(
    service: Service,
    days: int = USUAL_DAYS,
    model: str | None = None,
    part: str = "",
    *,
    is_limited: bool = False,
) -> Stats:
    review = service.review
    rate = review.settings.audit_rate
    served = {name: each.bundle for name, each in service.models.predictors.items()}

    def gather(connection: Connection) -> Stats:
        waiting = read_backlog(connection, model, part)
        readers = review.settings.readers
        return overview.gather(connection, days, model, rate, served, waiting, part, readers)

    stats = await review.read(gather)
    # The webhook's messages are about all sites.
    return stats.model_copy(update={"webhook": NO_DELIVERIES}) if is_limited else stats
