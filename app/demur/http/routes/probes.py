"""Probes for a supervisor or a load balancer."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from demur.http.problems import problem_responses
from demur.serving.service import ServiceDependency

router = APIRouter(tags=["Probes"])


class Liveness(BaseModel):
    live: Literal[True] = True


class Readiness(BaseModel):
    ready: bool


@router.get("/livez", summary="The process answers")
async def livez() -> Liveness:
    return Liveness()


@router.get(
    "/readyz",
    summary="The models are warm and the database can be read and written",
    responses=problem_responses(503),
)
async def readyz(service: ServiceDependency) -> Readiness:
    if service.review.stores:
        service.review.require_reachable()
    return Readiness(ready=bool(service.models.predictors))
