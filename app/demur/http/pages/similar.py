"""Images that are alike: training images for a reviewer, and groups of cases for the monitor."""

import base64
import time
from dataclasses import dataclass

import numpy as np
from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse
from sqlalchemy import Connection

from demur.core.text import Storable
from demur.http.dependencies import (
    ReviewDependency,
    Reviewer,
    ServiceDependency,
    limit_of,
    needs,
    reservation_of,
)
from demur.http.limits import own_case_only, within_limit
from demur.http.rendering import render
from demur.http.routes.stats import MOST_DAYS, USUAL_DAYS
from demur.monitor.ledger.counts import DAY
from demur.review import claims, new_classes
from demur.review.stored_cases import StoredCase
from demur.serving.capacity import Reservation
from demur.serving.case_features import direction_of
from demur.serving.service import Service

EXAMPLES_SHOWN = 6

router = APIRouter(include_in_schema=False, dependencies=[needs("review")])


@dataclass(frozen=True)
class UnknownCases:
    """One model's cases that were answered "none of these"."""

    model: str
    groups: list[list[StoredCase]]
    others: list[StoredCase]
    # False if the model is not served, or has no features to compare.
    compared: bool


@router.post("/review/cases/{id}/similar")
@own_case_only
async def show_similar(
    id: str,
    request: Request,
    review: ReviewDependency,
    service: ServiceDependency,
    reviewer: Reviewer,
) -> HTMLResponse:
    def work(connection: Connection) -> str:
        # The classes of these images give the model's opinion away.
        return claims.look_at_opinion(connection, id, reviewer).model

    predictor, shown = service.models.predictors.get(await review.write(work)), []
    # Training images may be any site's.
    examples = predictor.examples if predictor and not limit_of(request) else None
    if predictor and examples:
        direction = await direction_of(id, predictor, service, reservation_of(request))
        for row in [] if direction is None else examples.nearest(direction, EXAMPLES_SHOWN):
            picture = base64.b64encode(examples.pictures[row]).decode()
            shown.append((predictor.classes[examples.labels[row]], picture))
    return render(request, "similar.html", examples=shown)


@router.get("/monitor/unknown")
@within_limit
async def show_unknown(
    request: Request,
    review: ReviewDependency,
    service: ServiceDependency,
    days: int = USUAL_DAYS,
    model: Storable | None = None,
) -> HTMLResponse:
    since = (time.time() // DAY - min(max(days, 1), MOST_DAYS) + 1) * DAY
    by_model = await review.read(
        lambda connection: new_classes.read_unknown(connection, since, model, limit_of(request))
    )
    found = [
        await group_cases(name, cases, service, reservation_of(request))
        for name, cases in by_model.items()
    ]
    is_cut = sum(map(len, by_model.values())) == new_classes.MOST_CASES
    limit = new_classes.MOST_CASES if is_cut else None
    return render(request, "unknown.html", found=found, limit=limit)


async def group_cases(
    model: str, cases: list[StoredCase], service: Service, reservation: Reservation
) -> UnknownCases:
    predictor = service.models.predictors.get(model)
    if predictor is None or predictor.familiarity is None:
        return UnknownCases(model, [], cases, compared=False)
    readable, directions = [], []
    for case in cases:
        direction = await direction_of(case.id, predictor, service, reservation)
        if direction is not None:
            readable.append(case)
            directions.append(direction)
    found = await service.workers.run(lambda: new_classes.group_similar(np.array(directions)))
    groups = [[readable[row] for row in rows] for rows in found]
    grouped = {case.id for group in groups for case in group}
    return UnknownCases(model, groups, [c for c in cases if c.id not in grouped], compared=True)
