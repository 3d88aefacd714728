"""`/v1/stats`: audit results, drift and the reviewers' workload."""

from typing import Annotated

from fastapi import APIRouter, Query
from sqlalchemy import Connection

from demur.core.text import Storable
from demur.http.dependencies import Part, ReviewDependency, ServiceDependency, needs
from demur.http.problems import problem_responses
from demur.monitor import overview
from demur.monitor.schemas import Stats
from demur.review.stored_cases import read_backlog

router = APIRouter(
    prefix="/v1", tags=["Monitoring"], responses=problem_responses(401, 403, 404, 422, 503)
)

MOST_DAYS = 3_660
Days = Annotated[int, Query(ge=1, le=MOST_DAYS, description="Whole days in UTC, today included.")]
USUAL_DAYS = 30


@router.get("/stats", summary="Audits, drift and workload", dependencies=[needs("review")])
async def get_stats(
    review: ReviewDependency,
    service: ServiceDependency,
    days: Days = USUAL_DAYS,
    model: Storable | None = None,
    part: Part = "",
) -> Stats:
    rate = review.settings.audit_rate
    served = {name: each.bundle for name, each in service.models.predictors.items()}

    def gather(connection: Connection) -> Stats:
        waiting = read_backlog(connection, model, part)
        return overview.gather(connection, days, model, rate, served, waiting, part)

    return await review.read(gather)
