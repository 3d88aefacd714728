"""An admin's routes: a model's versions, its error target, and retraining it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import Connection

from demur.core.errors import BundleError, NotFoundError, OptionError, StorageError
from demur.core.text import Storable, Tag
from demur.http.bodies import SmallBodyRoute
from demur.http.dependencies import ServiceDependency, caller_of, needs
from demur.http.logged_requests import log_as
from demur.http.problems import problem_responses
from demur.models import jobs, versions
from demur.models.error_targets import set_error_target
from demur.models.schemas import Job, ModelVersions
from demur.review.challenger.overview import describe_versions, policies_in_use
from demur.serving.service import Service

router = APIRouter(
    prefix="/v1",
    tags=["Versions"],
    dependencies=[needs()],
    responses=problem_responses(400, 401, 403, 404, 408, 409, 413, 422, 503),
    route_class=SmallBodyRoute,
)
Result = TypeVar("Result")
Minutes = Annotated[float, Field(ge=0.01, allow_inf_nan=False)]


class NewVersion(BaseModel):
    model_config = ConfigDict(extra="forbid")

    bundle: Annotated[Storable, Field(description="A bundle's folder on the server. It is copied.")]


class ExpectedRevision(BaseModel):
    model_config = ConfigDict(extra="forbid")

    revision: int | None = Field(
        None, description="The one that you saw. After a later change, nothing is done."
    )


class Promotion(ExpectedRevision):
    version: int | Tag | None = Field(
        None, description="A number or hash. Default: the challenger."
    )
    force: bool = Field(False, description="Even if callers lose a policy, guarantee or class.")


class NewErrorTarget(ExpectedRevision):
    max_error: float = Field(description="One of the model's `error_targets`.", examples=[0.03])


class Retraining(BaseModel):
    model_config = ConfigDict(extra="forbid")

    minutes: Minutes | None = Field(None, description="As for `demur retrain`.")


@router.get("/models/{name}/versions", summary="See the versions, their history and the comparison")
async def list_versions(name: str, service: ServiceDependency) -> ModelVersions:
    return await _read_if_possible(service, partial(describe_versions, name, service.settings))


@router.post("/models/{name}/versions", summary="Add a challenger", status_code=201)
async def add_version(
    name: str, new: NewVersion, request: Request, service: ServiceDependency
) -> ModelVersions:
    def add(by: str) -> None:
        try:
            versions.add_version(name, Path(new.bundle), service.settings, by=by)
        except BundleError as error:  # It is the caller's bundle, so trying again would not help.
            raise OptionError(str(error), code=error.code) from error

    return await apply_change(name, request, service, add)


@router.post("/models/{name}/promote", summary="Put a version in service")
async def promote(
    name: str, request: Request, service: ServiceDependency, asked: Promotion | None = None
) -> ModelVersions:
    asked = asked or Promotion()
    change = partial(
        versions.promote,
        name,
        service.settings,
        None if asked.version is None else str(asked.version),
        force=asked.force,
        in_use=await _read_if_possible(service, partial(policies_in_use, name)),
        revision=asked.revision,
    )
    return await apply_change(name, request, service, change)


@router.post("/models/{name}/rollback", summary="Go back to the version that served before")
async def rollback(
    name: str, request: Request, service: ServiceDependency, asked: ExpectedRevision | None = None
) -> ModelVersions:
    revision = asked.revision if asked else None
    change = partial(versions.rollback, name, service.settings, revision=revision)
    return await apply_change(name, request, service, change)


@router.post("/models/{name}/dismiss", summary="End the challenger's trial")
async def dismiss(
    name: str, request: Request, service: ServiceDependency, asked: ExpectedRevision | None = None
) -> ModelVersions:
    revision = asked.revision if asked else None
    change = partial(versions.dismiss, name, service.settings, revision=revision)
    return await apply_change(name, request, service, change)


@router.post("/models/{name}/error-target", summary="Make another error target the default")
async def move_error_target(
    name: str, request: Request, service: ServiceDependency, asked: NewErrorTarget
) -> ModelVersions:
    change = partial(
        set_error_target, name, asked.max_error, service.settings, revision=asked.revision
    )
    return await apply_change(name, request, service, change)


@router.post("/models/{name}/retrain", summary="Start a retraining", status_code=202)
async def retrain(
    name: str, request: Request, service: ServiceDependency, asked: Retraining | None = None
) -> Job:
    by, minutes = caller_of(request).name, asked.minutes if asked else None
    log_as(request, "retraining.started")
    return await asyncio.to_thread(jobs.start_retraining, name, service.settings, by, minutes)


@router.get("/job", summary="Follow the latest retraining")
async def get_job(service: ServiceDependency) -> Job:
    job = await asyncio.to_thread(jobs.latest_job, service.settings)
    if job:
        return job
    raise NotFoundError("No retraining has been started.", code="no_job")


@router.delete("/job", summary="Stop the retraining", status_code=204)
async def stop_job(request: Request, service: ServiceDependency) -> None:
    log_as(request, "retraining.stopped")
    await asyncio.to_thread(jobs.stop_job, service.settings)


async def apply_change(
    name: str, request: Request, service: Service, change: Callable[..., object]
) -> ModelVersions:
    """This worker serves the result before it replies. The others follow at their next look."""
    await asyncio.to_thread(change, by=caller_of(request).name)
    await asyncio.to_thread(service.models.refresh)
    return await list_versions(name, service)


async def _read_if_possible(
    service: Service, work: Callable[[Connection | None], Result]
) -> Result:
    """A rollback must not depend on the database."""
    if service.review.stores and service.review.reachable:
        with suppress(StorageError):
            return await service.review.read(work)
    return await asyncio.to_thread(work, None)
