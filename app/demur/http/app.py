"""Putting the service together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from demur.core.settings import Settings
from demur.http.access import AccessMiddleware
from demur.http.dependencies import checked_query
from demur.http.logged_requests import EventLogMiddleware
from demur.http.middleware import PathPrefixMiddleware, RequestLogMiddleware, ReservationMiddleware
from demur.http.pages import docs, heatmaps, masks, monitor, sign_in, similar, upload
from demur.http.pages import learning as learning_page
from demur.http.pages import models as models_page
from demur.http.pages import review as review_page
from demur.http.problems import handle_errors
from demur.http.rendering import STATIC_FOLDERS
from demur.http.routes import (
    cases,
    holds,
    learning,
    models,
    open_inference,
    operations,
    predictions,
    record,
    reviewing,
    stats,
    versions,
)
from demur.http.routes.open_inference.wire import HEADER_LENGTH
from demur.models.model_store import ModelStore
from demur.serving.service import Service
from demur.serving.stored_state import StoredState

RESOURCES = (open_inference, reviewing, cases, record, learning, stats, models, versions, holds)
PAGES = (
    upload,
    review_page,
    masks,
    heatmaps,
    learning_page,
    monitor,
    similar,
    models_page,
    sign_in,
    docs,
)


def create_app(
    settings: Settings, store: ModelStore | None = None, review: StoredState | None = None
) -> FastAPI:
    """What is not given is loaded or opened when the app starts."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with app.state.service.running():
            yield

    app: FastAPI = FastAPIOffline(
        title="Demur",
        summary="Classifies an image, says how unsure it is, and refers doubtful cases.",
        version=version("demur"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        static_url=docs.ASSETS,
        # Its spans would hold the query, which may name a patient or a part.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = Service(settings, store, review)
    handle_errors(app)
    # The last one added is the first that a request meets.
    app.add_middleware(ReservationMiddleware, backlog=app.state.service.backlog)
    app.add_middleware(EventLogMiddleware)
    app.add_middleware(AccessMiddleware)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            expose_headers=("Retry-After", "X-Request-ID", HEADER_LENGTH),
        )
    app.add_middleware(RequestLogMiddleware, metrics=app.state.service.metrics)
    if settings.root_path:
        app.add_middleware(PathPrefixMiddleware, prefix=settings.root_path)
    # These come first and need no dependency, since `include_router` costs each request time.
    parts = (predictions, operations, *PAGES)
    app.router.routes[:0] = [route for part in parts for route in part.router.routes]
    for resource in RESOURCES:
        app.include_router(resource.router, dependencies=[Depends(checked_query)])
    for address, folder in STATIC_FOLDERS.items():
        app.mount(address, StaticFiles(directory=folder))
    docs.declare_keys(app)
    return app
