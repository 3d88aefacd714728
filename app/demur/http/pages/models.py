"""`/models`: an admin's page for versions, holds and the default policy."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Form, Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response
from pydantic import BaseModel
from sqlalchemy import Connection

from demur.bundles.bundle import Bundle
from demur.core.errors import ConflictError, DemurError, StorageError
from demur.core.policy import Policy
from demur.core.tags import describe_tags, parse_tags, part_of, tags_of
from demur.core.text import Note, Storable
from demur.http.bodies import SmallBodyRoute
from demur.http.dependencies import ServiceDependency, caller_of, limit_of, needs, part_for
from demur.http.limits import beyond_limit, within_limit
from demur.http.pages.advice import Standing, advise, describe_verdicts, find_standings
from demur.http.problems import Problem
from demur.http.rendering import render
from demur.http.routes import holds, versions
from demur.http.routes.models import report_of
from demur.http.routes.stats import USUAL_DAYS, read_stats
from demur.models.discovery import list_bundles
from demur.models.error_targets import serve_as_default, set_default_policy
from demur.models.jobs import latest_job
from demur.models.versions import check_revision, numbered
from demur.monitor.guard.holds import resume
from demur.monitor.guard.looser import LooserOffer, find_looser_offer
from demur.monitor.ledger.streams import stream_ids_of
from demur.monitor.promises import first_of_days
from demur.monitor.schemas import Hold, HoldRequest
from demur.monitor.workload import hours_for_all
from demur.review import recall
from demur.serving.service import Service

router = APIRouter(include_in_schema=False, dependencies=[needs()], route_class=SmallBodyRoute)


class PressedButton(BaseModel):
    action: Literal[
        "promote",
        "rollback",
        "dismiss",
        "target",
        "make_default",
        "loosen",
        "retrain",
        "stop",
        "hold",
        "resume",
    ]
    revision: int | None = None
    version: int | None = None
    force: bool = False
    max_error: float = 0
    policy: Storable = ""
    threshold: float | None = None
    tag: list[Storable] = []
    note: Note = ""
    minutes: versions.Minutes | Literal[""] = ""


@dataclass
class Findings:
    """What the database says of the version in service. The page must also open without it."""

    holds: list[Hold]
    standings: list[Standing] = field(default_factory=list)
    offer: LooserOffer | None = None
    # The reviewer hours a day that one look at every image would take.
    hours_for_all: float | None = None

    def verdicts_for(self, hold: Hold) -> str:
        held = [each for each in self.standings if each.part == part_of(hold.tags)]
        return describe_verdicts(held[:1]) if held else ""


@router.get("/models")
@within_limit
async def show_models(
    request: Request, service: ServiceDependency, model: Storable | None = None
) -> HTMLResponse:
    return await _page(request, service, model)


@router.get("/models/job")
async def show_job(request: Request, service: ServiceDependency) -> HTMLResponse:
    """The part of the page that its script keeps fresh."""
    job = await asyncio.to_thread(latest_job, service.settings)
    return render(request, "job.html", job=job)


@router.get("/models/report")
async def show_report(
    request: Request, model: Storable, version: int, service: ServiceDependency
) -> Response:
    bundle = await asyncio.to_thread(numbered, model, version, service.settings)
    return await report_of(bundle, request, "/models")


@router.post("/models")
@within_limit
async def act(
    request: Request,
    service: ServiceDependency,
    model: Storable,
    pressed: Annotated[PressedButton, Form()],
) -> Response:
    try:
        await _do(pressed, model, request, service)
    except DemurError as error:
        return await _page(request, service, model, Problem.from_error(error))
    root = request.scope.get("root_path", "")
    place = "#retraining" if pressed.action == "retrain" else ""
    return RedirectResponse(f"{root}/models?{urlencode({'model': model})}{place}", 303)


async def _do(pressed: PressedButton, name: str, request: Request, service: Service) -> None:
    limit = limit_of(request)
    if limit and pressed.action not in ("hold", "resume"):
        raise beyond_limit(limit)
    seen = versions.ExpectedRevision(revision=pressed.revision)
    match pressed.action:
        case "promote":
            asked = versions.Promotion(version=pressed.version, force=pressed.force, **dict(seen))
            await versions.promote(name, request, service, asked)
        case "rollback":
            await versions.rollback(name, request, service, seen)
        case "dismiss":
            await versions.dismiss(name, request, service, seen)
        case "target":
            target = versions.NewErrorTarget(max_error=pressed.max_error, **dict(seen))
            await versions.move_error_target(name, request, service, target)
        case "make_default":
            change = partial(
                set_default_policy, name, pressed.policy, service.settings, **dict(seen)
            )
            await versions.apply_change(name, request, service, change)
        case "loosen":
            await _loosen(pressed, name, request, service)
        case "retrain":
            time_allowed = versions.Retraining(minutes=pressed.minutes or None)
            await versions.retrain(name, request, service, time_allowed)
        case "stop":
            await versions.stop_job(request, service)
        case "hold":
            reason = HoldRequest(note=pressed.note.strip() or None)
            await holds.hold(name, request, service, reason, limit)
        case "resume":
            bundle, by = service.models.get(name).bundle, caller_of(request).name
            part = part_for(request, parse_tags(pressed.tag))
            await service.review.change_holds(partial(resume, bundle=bundle, by=by, part=part))


async def _loosen(pressed: PressedButton, name: str, request: Request, service: Service) -> None:
    bundle = service.models.get(name).bundle
    await asyncio.to_thread(check_revision, name, service.settings, pressed.revision)
    offer = await service.review.read(partial(find_looser_offer, bundle=bundle))
    if offer is None or offer.policy.threshold != pressed.threshold:
        raise ConflictError(
            "Later verdicts have changed that offer, so nothing was done. Look again.",
            code="changed_meanwhile",
        )
    why = f"{offer.verdicts:,} verdicts certified its threshold."
    change = partial(serve_as_default, bundle, offer.name, offer.policy, service.settings, why=why)
    await versions.apply_change(name, request, service, change)


async def _find(name: str, bundle: Bundle | None, service: Service, limit: str) -> Findings:
    review = service.review
    placed = [hold for hold in review.guards.holds.values() if hold.model == name]
    found = Findings([hold.within(limit) for hold in placed if hold.concerns(limit)])

    def with_what_went_out(connection: Connection) -> list[Hold]:
        return [
            hold if hold.cause == "new_tag" else recall.report(connection, hold)
            for hold in found.holds
        ]

    def measured_hours(connection: Connection) -> float | None:
        stream_ids = stream_ids_of(connection, name, limit)
        return hours_for_all(connection, stream_ids, first_of_days(USUAL_DAYS))

    with suppress(StorageError):
        if found.holds:
            found.holds = await review.read(with_what_went_out)
        if bundle and review.stores and review.reachable:
            stats = await read_stats(service, 1, name, limit)
            found.standings = find_standings(stats, {name: bundle}, review.guards, limit)
            found.offer = await review.read(partial(find_looser_offer, bundle=bundle))
            found.hours_for_all = await review.read(measured_hours)
    return found


def _other_policies(bundle: Bundle) -> dict[str, Policy]:
    return {name: each for name, each in bundle.policies.items() if name != bundle.default_policy}


async def _page(
    request: Request, service: Service, name: str | None, problem: Problem | None = None
) -> HTMLResponse:
    names = list(await asyncio.to_thread(list_bundles, service.settings))
    name = name or (service.models.default if service.models.default in names else None) or names[0]
    predictor = service.models.predictors.get(name)
    bundle = predictor.bundle if predictor else None
    found = await _find(name, bundle, service, limit_of(request))
    job = await asyncio.to_thread(latest_job, service.settings)
    return render(
        request,
        "models.html",
        problem.status if problem else 200,
        problem=problem,
        names=names,
        wrong_means=predictor and predictor.task.wrong_means,
        model=await versions.list_versions(name, service),
        other_policies=_other_policies(bundle) if bundle else {},
        own_holds=found.holds,
        own_tags=tags_of(limit_of(request)),
        verdicts_for=found.verdicts_for,
        describe_tags=describe_tags,
        advice=advise(found.standings, waiting=0),
        offer=found.offer,
        not_loaded=service.models.failures.get(name),
        job=job if job and job.model == name else None,
        busy_with=job.model if job and job.model != name and job.state == "running" else None,
        keeps_images=service.settings.keep_image_hours > 0,
        audit_rate=service.settings.audit_rate,
        readers=service.settings.readers,
        hours_for_all=found.hours_for_all,
    )
