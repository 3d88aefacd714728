"""For whoever runs the service: probes, and `/metrics` for Prometheus."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel

from demur.core.errors import StorageError
from demur.core.tags import describe_part, describe_tags
from demur.http.dependencies import ServiceDependency
from demur.http.problems import problem_responses
from demur.http.routes.stats import read_stats
from demur.models.model_store import ModelStore
from demur.monitor.guard.guards import Guards
from demur.monitor.schemas import PolicyStats, Stats
from demur.serving.service import Service

# Within Prometheus's usual 10 seconds, so that a hung database cannot hide the other figures.
DATABASE_SECONDS = 5

Series = Iterable[tuple[Sequence[str], float]]

router = APIRouter()


class Liveness(BaseModel):
    live: Literal[True] = True


class Readiness(BaseModel):
    ready: bool


@router.get("/livez", tags=["Probes"], summary="The process answers")
async def livez() -> Liveness:
    return Liveness()


@router.get(
    "/readyz",
    tags=["Probes"],
    summary="The models are warm and the database can be read and written",
    responses=problem_responses(503),
)
async def readyz(service: ServiceDependency) -> Readiness:
    if service.review.stores:
        service.review.require_reachable()
    return Readiness(ready=bool(service.models.predictors))


@dataclass(frozen=True)
class _Collected:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


@router.get(
    "/metrics",
    tags=["Monitoring"],
    responses=problem_responses(401),
    summary="Figures for Prometheus",
    response_class=PlainTextResponse,
)
async def scrape(service: ServiceDependency) -> Response:
    service.update_gauges()
    families = list(_models(service.models, service.review.guards))
    if service.review.stores:
        stats = await _stats(service)
        families.append(
            _one("database_up", "1 if the database can be read and written.", stats is not None)
        )
        families += _review(stats) if stats else ()
    text = await asyncio.to_thread(_exposition, service, families)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _stats(service: Service) -> Stats | None:
    if service.review.reachable:
        with suppress(StorageError, TimeoutError):
            async with asyncio.timeout(DATABASE_SECONDS):
                return await read_stats(service)
    return None


def _exposition(service: Service, shared: list[Metric]) -> bytes:
    own = list(service.metrics.collect())
    replica = service.metrics.replica
    if replica:
        for family in own:
            family.samples = [
                sample._replace(labels=sample.labels | {"replica": replica})
                for sample in family.samples
            ]
    return generate_latest(_Collected(own + shared))


def _models(store: ModelStore, guards: Guards) -> Iterator[Metric]:
    served, failures = store.predictors, store.failures
    yield _gauge(
        "model_info",
        "The models in use.",
        ("model", "version", "provider"),
        (((name, each.bundle.version, each.source.provider), 1) for name, each in served.items()),
    )
    yield _gauge(
        "model_held",
        "1 while the model is held, and refers every image.",
        ("model",),
        (((name,), guards.is_held(each.bundle)) for name, each in served.items()),
    )
    yield _gauge(
        "tags_held",
        "1 while the model is held for the images with these tags.",
        ("model", "tags"),
        (
            ((name, describe_part(part)), guards.hold_on(name, part) is not None)
            for name, each in served.items()
            for part in sorted(guards.parts_of(name))
            if part or each.bundle.tag_names
        ),
    )
    yield _gauge(
        "bundle_refused",
        "1 if the bundle now in the store could not be loaded.",
        ("model",),
        (((name,), name in failures) for name in served | failures),
    )


def _review(stats: Stats) -> Iterator[Metric]:
    waiting = stats.backlog
    yield _gauge(
        "review_cases",
        "Cases that await a person.",
        ("state",),
        [(("open",), waiting.open), (("disputed",), waiting.disputed)],
    )
    yield _one("review_oldest_seconds", "Age of the oldest open case.", waiting.oldest_seconds or 0)
    yield _one("webhook_waiting", "Messages not yet delivered.", stats.webhook.waiting)
    labels = ("model", "policy", "tags")
    live = {_labels(each): each for each in stats.policies if each.served and each.calibrated}
    drifts = [(names, policy.drift) for names, policy in live.items() if policy.drift]
    yield _gauge(
        "drift_level",
        "Evidence of drift: the alarm is raised at 1.",
        labels,
        ((names, drift.level) for names, drift in drifts),
    )
    yield _gauge(
        "drift_alarm",
        "1 while the alarm is raised.",
        labels,
        ((names, drift.alarm) for names, drift in drifts),
    )
    yield _gauge(
        "promises_broken",
        "Promises whose status is `broken`.",
        labels,
        ((names, sum(p.status == "broken" for p in live[names].promises)) for names in live),
    )


def _labels(policy: PolicyStats) -> tuple[str, ...]:
    """A series about images without tags lacks that label."""
    names = (policy.model.name, policy.policy)
    return (*names, describe_tags(policy.tags)) if policy.tags else names


def _gauge(name: str, meaning: str, labels: Sequence[str], series: Series) -> Metric:
    family = GaugeMetricFamily(f"demur_{name}", meaning, labels=labels)
    for values, figure in series:
        family.add_metric(values, float(figure))
    return family


def _one(name: str, meaning: str, figure: float) -> Metric:
    return _gauge(name, meaning, (), [((), figure)])
