"""`/models`: an admin's page. Its forms do what the routes in `routes/versions.py` do."""

import asyncio
from contextlib import suppress
from typing import Annotated, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Form, Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response
from pydantic import BaseModel

from demur.core.errors import DemurError, NotFoundError, StorageError
from demur.core.text import Note, Storable
from demur.http.bodies import SmallBodyRoute
from demur.http.dependencies import ServiceDependency, needs
from demur.http.problems import Problem
from demur.http.rendering import render
from demur.http.routes import holds, versions
from demur.http.routes.models import report_of
from demur.models.discovery import list_bundles
from demur.models.jobs import latest_job
from demur.models.versions import numbered
from demur.monitor.schemas import HoldReport, HoldRequest
from demur.serving.service import Service

router = APIRouter(include_in_schema=False, dependencies=[needs()], route_class=SmallBodyRoute)


class PressedButton(BaseModel):
    action: Literal["promote", "rollback", "dismiss", "target", "retrain", "stop", "hold", "resume"]
    revision: int | None = None
    version: int | None = None
    force: bool = False
    max_error: float = 0
    note: Note = ""
    minutes: versions.Minutes | Literal[""] = ""


@router.get("/models")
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
        case "retrain":
            time_allowed = versions.Retraining(minutes=pressed.minutes or None)
            await versions.retrain(name, request, service, time_allowed)
        case "stop":
            await versions.stop_job(service)
        case "hold":
            await holds.hold(name, request, service, HoldRequest(note=pressed.note.strip() or None))
        case "resume":
            await holds.resume(name, request, service)


async def _hold_of(name: str, service: Service) -> HoldReport | None:
    """The page must open while the database is down too, for a rollback."""
    with suppress(NotFoundError, StorageError):
        return await holds.get_hold(name, service)
    return None


async def _page(
    request: Request, service: Service, name: str | None, problem: Problem | None = None
) -> HTMLResponse:
    names = list(await asyncio.to_thread(list_bundles, service.settings))
    name = name or (service.models.default if service.models.default in names else None) or names[0]
    predictor = service.models.predictors.get(name)
    return render(
        request,
        "models.html",
        problem.status if problem else 200,
        problem=problem,
        names=names,
        wrong_means=predictor and predictor.task.wrong_means,
        model=await versions.list_versions(name, service),
        hold=await _hold_of(name, service),
        not_loaded=service.models.failures.get(name),
        job=await asyncio.to_thread(latest_job, service.settings),
        keeps_images=service.settings.keep_image_hours > 0,
        audit_rate=service.settings.audit_rate,
    )
