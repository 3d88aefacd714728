"""What the routes share: the settings, the loaded models, the database and the upload pipeline."""

import asyncio
import logging
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from demur.core.errors import DemurError
from demur.core.settings import Settings
from demur.models.model_store import ModelStore
from demur.review.challenger.running import Challengers
from demur.serving.capacity import Backlog, Workers
from demur.serving.metrics import Metrics
from demur.serving.pipeline import Pipeline
from demur.serving.stored_state import StoredState

GAUGE_SECONDS = 1
FIRST_KEY_ADVICE = (
    "Sign in with it in the browser, or send it as 'Authorization: Bearer KEY'.\n"
    "It is not shown again. To make another: demur keys create NAME --role admin"
)

log = logging.getLogger("demur")


class Service:
    def __init__(
        self,
        settings: Settings,
        models: ModelStore | None = None,
        review: StoredState | None = None,
    ) -> None:
        self.settings = settings
        self._models = models
        self._review = review
        self.workers = Workers()
        self.backlog = Backlog(settings.max_backlog_images, settings.max_backlog_mb * 1e6)
        self.metrics = Metrics()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if self._models is None:
            self._models = await asyncio.to_thread(ModelStore, self.settings)
        if self._review is None:
            self._review = await asyncio.to_thread(StoredState, self.settings)
        self.pipeline = Pipeline(self._models, self._review, self.workers, self.metrics)
        async with self._review.running(self._models), self._shadowing():
            await asyncio.to_thread(self._offer_first_key)
            jobs = [asyncio.create_task(self._refresh_gauges())]
            if self.settings.reload_seconds:
                jobs.append(asyncio.create_task(self._reload_models()))
            try:
                yield
            finally:
                for job in jobs:
                    job.cancel()
                await asyncio.wait(jobs)

    @asynccontextmanager
    async def _shadowing(self) -> AsyncIterator[None]:
        challengers = Challengers(
            self.settings, self.review.database, lambda: self.backlog.images > 0
        )
        thread = threading.Thread(target=challengers.run, name="demur-shadow", daemon=True)
        if self.review.stores:
            thread.start()
        try:
            yield
        finally:
            challengers.stopping.set()
            if thread.is_alive():
                await asyncio.to_thread(thread.join, self.settings.database_seconds)

    def _offer_first_key(self) -> None:
        keyring, notice = self.review.keyring, "Other machines can reach Demur, so it needs keys."
        if self.settings.log_format == "json":
            # Such output is collected and shipped elsewhere, standard error included.
            if keyring.lacks_admin:
                log.warning("%s Make one: demur keys create NAME --role admin", notice)
            return
        secret = keyring.make_first_key()
        if secret:
            print(f"{notice} Admin key: {secret}\n{FIRST_KEY_ADVICE}", file=sys.stderr, flush=True)

    async def _refresh_gauges(self) -> None:
        """Keep this worker's gauges fresh, since Prometheus may scrape another worker."""
        while True:
            self.update_gauges()
            await asyncio.sleep(GAUGE_SECONDS)

    def update_gauges(self) -> None:
        self.metrics.backlog_images.set(self.backlog.images)
        self.metrics.backlog_bytes.set(self.backlog.size)

    async def _reload_models(self) -> None:
        while True:
            await asyncio.sleep(self.settings.reload_seconds)
            try:
                await asyncio.to_thread(self.models.refresh)
            except Exception:
                log.exception("The model store could not be read; the models in use stay.")

    @property
    def models(self) -> ModelStore:
        if self._models is None:
            raise DemurError("The models are still warming up.", code="not_ready")
        return self._models

    @property
    def review(self) -> StoredState:
        if self._review is None:
            raise DemurError("The service is still starting.", code="not_ready")
        return self._review
