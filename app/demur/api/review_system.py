"""Everything that keeps its state in the database, and the background jobs that look after it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from sqlalchemy import Connection

from demur.access.keyring import Keyring
from demur.errors import StorageError
from demur.monitor.traffic import TrafficRecorder
from demur.review import retention
from demur.review.writer import CaseWriter
from demur.settings import Settings
from demur.storage.database import Database, logged_reason
from demur.webhooks.outbox import Outbox
from demur.webhooks.sender import WebhookSender

REFRESH_SECONDS = 1.0
DELIVERY_SECONDS = 0.25
SWEEP_SECONDS = 600.0

log = logging.getLogger("demur")
Result = TypeVar("Result")


class ReviewSystem:
    """The constructor opens the database, so it blocks."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.stores = settings.storage == "on"
        self.database = Database(settings)
        self.keyring = Keyring(settings, self.database)
        self.outbox = Outbox(self.database, enabled=self.stores and bool(settings.webhook_url))
        self.writer = CaseWriter(
            self.database, settings.audit_rate, TrafficRecorder(self.database, self.outbox)
        )
        self.reachable = True
        self._webhook = WebhookSender(settings, self.outbox) if self.outbox.enabled else None
        self._prepared = False
        try:
            self._refresh()
        except StorageError:
            self.database.close()
            raise

    async def read(self, work: Callable[[Connection], Result]) -> Result:
        def run() -> Result:
            with self.database.reading() as connection:
                return work(connection)

        return await asyncio.to_thread(run)

    async def write(self, work: Callable[[Connection], Result]) -> Result:
        def run() -> Result:
            with self.database.writing() as connection:
                return work(connection)

        return await asyncio.to_thread(run)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        stopping = asyncio.Event()
        jobs = [(self._check, REFRESH_SECONDS), (self._sweep, SWEEP_SECONDS)]
        if self._webhook:
            jobs.append((self._webhook.deliver, DELIVERY_SECONDS))
        tasks = [asyncio.create_task(_repeat(job, seconds, stopping)) for job, seconds in jobs]
        self.writer.start()
        try:
            yield
        finally:
            stopping.set()
            await asyncio.to_thread(self.writer.stop)
            await asyncio.gather(*tasks)
            if self._webhook:
                await self._webhook.close()
            self.database.close()

    def _refresh(self) -> None:
        """With storage off, the database is opened only if there are keys to look for."""
        keyring = self.keyring
        may_hold_keys = not keyring.turned_off and self.database.exists
        if not self._prepared and (self.stores or keyring.always_required or may_hold_keys):
            self.database.prepare()
            self._prepared = True
        if self._prepared:
            keyring.refresh()

    async def _check(self) -> bool:
        try:
            await asyncio.to_thread(self._refresh)
        except StorageError as error:
            if self.reachable:
                log.error("The database is not available: %s.", logged_reason(error))
            self.reachable = False
        else:
            self.reachable = True
        return False

    async def _sweep(self) -> bool:
        days = self.settings.retention_days
        return self._prepared and await asyncio.to_thread(retention.sweep, self.database, days)


async def _repeat(
    job: Callable[[], Awaitable[bool]], seconds: float, stopping: asyncio.Event
) -> None:
    """Run a job every few seconds, and again at once if it returns True."""
    while not stopping.is_set():
        more = False
        try:
            more = await job()
        except StorageError:
            pass  # `_check` reports an outage, once.
        except Exception:
            log.exception("A background job failed, and will run again.")
        with suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), 0.01 if more else seconds)
