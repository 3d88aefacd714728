"""Putting the service together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from demur.api import (
    cases,
    desk_pages,
    docs_page,
    models,
    open_inference,
    predictions,
    probes,
    reviewing,
    scrape,
    sign_in,
    stats,
    upload_page,
)
from demur.api.guard import Guard
from demur.api.observer import Observer
from demur.api.prefix import Prefix
from demur.api.problems import handle_errors
from demur.api.service import Service
from demur.review.desk import Desk
from demur.settings import Settings
from demur.store import ModelStore
from demur.web import STATIC

RESOURCES = (reviewing, cases, stats, models, open_inference, probes, scrape)
PAGES = (upload_page, desk_pages, sign_in, docs_page)


def create_app(
    settings: Settings, store: ModelStore | None = None, desk: Desk | None = None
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
        static_url=docs_page.ASSETS,
        # Its spans would hold the query, which may name a patient or a part.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = Service(settings, store, desk)
    handle_errors(app)
    # The last one added is the first that a request meets.
    app.add_middleware(Guard)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            expose_headers=("Retry-After", "X-Request-ID", open_inference.HEADER_LENGTH),
        )
    app.add_middleware(Observer, metrics=app.state.service.metrics)
    if settings.root_path:
        app.add_middleware(Prefix, prefix=settings.root_path)
    # An included router is searched anew for each request, and these routes are the busy ones.
    app.router.routes[:0] = predictions.router.routes
    for routes in (*RESOURCES, *PAGES):
        app.include_router(routes.router)
    app.mount("/static", StaticFiles(directory=STATIC), name="static")
    docs_page.declare_keys(app)
    return app
