"""Putting the service together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from demur.api.middleware.access import AccessMiddleware
from demur.api.middleware.path_prefix import PathPrefixMiddleware
from demur.api.middleware.request_log import RequestLogMiddleware
from demur.api.middleware.reservations import ReservationMiddleware
from demur.api.pages import docs, masks, monitor, sign_in, similar, upload
from demur.api.pages import learning as learning_page
from demur.api.pages import models as models_page
from demur.api.pages import review as review_page
from demur.api.problems import handle_errors
from demur.api.review_system import ReviewSystem
from demur.api.routes import (
    assess,
    cases,
    learning,
    models,
    open_inference,
    predictions,
    probes,
    prometheus,
    reviewing,
    stats,
    versions,
)
from demur.api.service import Service
from demur.registry.model_store import ModelStore
from demur.settings import Settings
from demur.web import STATIC

RESOURCES = (
    *(assess, reviewing, cases, learning, stats, models, versions),
    *(open_inference, probes, prometheus),
)
PAGES = (upload, review_page, masks, learning_page, monitor, similar, models_page, sign_in, docs)


def create_app(
    settings: Settings, store: ModelStore | None = None, review: ReviewSystem | None = None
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
    app.add_middleware(AccessMiddleware)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            expose_headers=("Retry-After", "X-Request-ID", open_inference.HEADER_LENGTH),
        )
    app.add_middleware(RequestLogMiddleware, metrics=app.state.service.metrics)
    if settings.root_path:
        app.add_middleware(PathPrefixMiddleware, prefix=settings.root_path)
    # `include_router` would build each route again, and search its routers anew for each request.
    parts = (predictions, *RESOURCES, *PAGES)
    app.router.routes[:0] = [route for part in parts for route in part.router.routes]
    app.mount("/static", StaticFiles(directory=STATIC), name="static")
    docs.declare_keys(app)
    return app
