"""Putting the service together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from demur.api import models, predictions, probes, upload_page
from demur.api.problems import handle_errors
from demur.api.service import Service
from demur.settings import Settings
from demur.store import ModelStore
from demur.web import STATIC


def create_app(settings: Settings, store: ModelStore | None = None) -> FastAPI:
    """With no `store` given, the models are loaded and warmed up when the app starts."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        await app.state.service.start()
        yield

    app: FastAPI = FastAPIOffline(
        title="Demur",
        summary="Classifies an image, says how unsure it is, and refers doubtful cases.",
        version=version("demur"),
        lifespan=lifespan,
        redoc_url=None,
        # Swagger UI would otherwise send the schema's address to an outside validator.
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.service = Service(settings, store)
    handle_errors(app)
    for routes in (predictions, models, probes, upload_page):
        app.include_router(routes.router)
    app.mount("/static", StaticFiles(directory=STATIC), name="static")
    return app
