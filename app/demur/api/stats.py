"""`/v1/stats`: can the model still be trusted, and are the reviewers keeping up?"""

from typing import Annotated

from fastapi import APIRouter, Query

from demur.api.callers import needs
from demur.api.problems import problem_responses
from demur.api.service import DeskDependency, ServiceDependency
from demur.review import stats
from demur.review.reports import Stats
from demur.review.text import Storable

router = APIRouter(
    prefix="/v1", tags=["Monitoring"], responses=problem_responses(401, 403, 404, 422, 503)
)

Days = Annotated[int, Query(ge=1, le=3_660, description="Whole days in UTC, today included.")]
USUAL_DAYS = 30


@router.get("/stats", summary="Audits, drift and workload", dependencies=[needs("review")])
async def get_stats(
    desk: DeskDependency,
    service: ServiceDependency,
    days: Days = USUAL_DAYS,
    model: Storable | None = None,
) -> Stats:
    rate = desk.settings.audit_rate
    served = {
        (name, version)
        for name, classifier in service.models.classifiers.items()
        for version in classifier.bundle.policy_versions.values()
    }
    return await desk.read(lambda connection: stats.gather(connection, days, model, rate, served))
