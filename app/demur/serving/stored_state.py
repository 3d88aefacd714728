"""Everything that keeps its state in the database, and the background jobs that look after it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

from sqlalchemy import Connection

from demur.access.keyring import Keyring
from demur.core.errors import DemurError, StorageError
from demur.core.settings import Settings
from demur.models import known_versions
from demur.models.model_store import ModelStore
from demur.monitor.guard.guards import Guards
from demur.monitor.traffic import TrafficRecorder
from demur.monitor.webhooks.outbox import Outbox
from demur.monitor.webhooks.sender import WebhookSender
from demur.review import recall, retention
from demur.review.writer import CaseWriter, check_writable
from demur.serving.event_log import EventLog
from demur.storage.database import Database, logged_reason
from demur.storage.deadlines import DatabaseThreads
from demur.storage.events import Event

# Of keys and holds. A promise that breaks is held on every replica within two of these.
REFRESH_SECONDS = 0.5
CHECK_SECONDS = 1.0
DELIVERY_SECONDS = 0.25
SWEEP_SECONDS = 600.0
FORGET_SECONDS = 60.0
LOG_SECONDS = 1.0
# Of each of three kinds. With the case writer's, they stay within the pool's 15 connections.
THREADS = 4

log = logging.getLogger("demur")
Result = TypeVar("Result")


class StoredState:
    """The constructor opens the database, so it blocks."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.stores = settings.storage == "on"
        self.database = Database(settings)
        self.keyring = Keyring(settings, self.database)
        self.outbox = Outbox(self.database, enabled=self.stores and bool(settings.webhook_url))
        self.log = EventLog(self.database, settings)
        self.guards = Guards(self.database, self.outbox)
        traffic = TrafficRecorder(self.database, self.outbox)
        self.writer = CaseWriter(self.database, settings, traffic, self.guards)
        seconds = settings.database_seconds
        self.readers = DatabaseThreads("read", THREADS, seconds)
        self.writers = DatabaseThreads("write", THREADS, seconds)
        self._background = DatabaseThreads("background", THREADS, seconds)
        # What the latest checks found the database unable to do: "read", "written" or both.
        self._failures: dict[str, StorageError] = {}
        self._webhook = (
            WebhookSender(settings, self.outbox, self._background) if self.outbox.enabled else None
        )
        self._prepared = False
        self._models: ModelStore | None = None
        try:
            self._refresh()
            if self._prepared:
                with self.database.reading() as connection:
                    known_versions.require_known(connection, settings)
        except DemurError:
            self.database.close()
            raise

    @property
    def reachable(self) -> bool:
        """Whether the database could be both read and written when it was last checked."""
        return not self._failures

    def require_reachable(self) -> None:
        for failure in self._failures.values():
            raise failure.detached()

    async def read(self, work: Callable[[Connection], Result]) -> Result:
        def run() -> Result:
            with self.database.reading() as connection:
                return work(connection)

        return await self.readers.run(run)

    async def write(self, work: Callable[[Connection], Result]) -> Result:
        def run() -> Result:
            with self.database.writing() as connection:
                return work(connection)

        return await self.writers.run(run)

    async def change_holds(self, work: Callable[[Connection], None]) -> None:
        """With storage off, the first hold makes the database."""
        if not self._prepared:
            await self.writers.run(self._prepare)
        await self.flush_traffic()
        await self.write(work)
        await self.writers.run(self._refresh)

    async def flush_traffic(self) -> None:
        """Store what this process has answered so far, without waiting for its turn."""
        await self.writers.run(self.writer.traffic.flush)

    @asynccontextmanager
    async def running(self, models: ModelStore) -> AsyncIterator[None]:
        self._models, stopping = models, asyncio.Event()
        jobs = [(self._check_reading, REFRESH_SECONDS), (self._sweep, SWEEP_SECONDS)]
        jobs.append((self.catch_up_log, CHECK_SECONDS))
        if self.stores:
            jobs += [(self._check_writing, CHECK_SECONDS), (self._forget, FORGET_SECONDS)]
            jobs.append((self._recall, CHECK_SECONDS))
        if self._webhook:
            jobs.append((self._webhook.deliver, DELIVERY_SECONDS))
        tasks = [asyncio.create_task(_repeat(job, seconds, stopping)) for job, seconds in jobs]
        self.writer.start()
        try:
            yield
        finally:
            stopping.set()
            # A webhook that is cut short stays in the outbox, and is sent again.
            jobs_ended = asyncio.wait(tasks, timeout=self.settings.database_seconds)
            await asyncio.gather(asyncio.to_thread(self.writer.stop), jobs_ended)
            for task in tasks:
                task.cancel()
            if self.reachable:
                with suppress(StorageError):
                    await self.writers.run(self.log.flush)
            if self._webhook:
                await self._webhook.close()
            self.database.close()

    def _prepare(self) -> None:
        self.database.prepare()
        self._prepared = True

    def _refresh(self) -> None:
        """With storage off, the database is opened only if it may hold keys or holds."""
        is_needed = self.stores or self.keyring.always_required or self.database.exists
        if is_needed and not self._prepared:
            self._prepare()
        if self._prepared:
            served = self._models.predictors if self._models else {}
            self.guards.refresh({name: each.bundle for name, each in served.items()})
            self.keyring.refresh()

    async def _check_reading(self) -> bool:
        await self._check("read", self._refresh)
        return False

    async def _check_writing(self) -> bool:
        await self._check("written", lambda: check_writable(self.database))
        return False

    async def _check(self, ability: str, attempt: Callable[[], None]) -> None:
        try:
            await self._background.run(attempt)
        except StorageError as error:
            if ability not in self._failures:
                log.error("The database cannot be %s: %s.", ability, logged_reason(error))
            self._failures[ability] = error
        else:
            if self._failures.pop(ability, None):
                log.info("The database can be %s again.", ability)

    async def _forget(self) -> bool:
        forget = partial(retention.forget_answers, self.database, self.settings)
        if self.database.holds_deleted:
            await asyncio.to_thread(self.database.overwrite_deleted)
        return await self._background.run(forget)

    async def _recall(self) -> bool:
        held = self.guards.holds.values()
        send = partial(recall.send_to_review, self.database, held)
        return bool(held) and await self._background.run(send)

    async def catch_up_log(self) -> bool:
        """Log the changes to the models, and the events that the database could not take."""
        if self._prepared and self._models and self.reachable:
            with suppress(StorageError):
                await self.writers.run(partial(self.log.catch_up, self._models))
        return False

    async def log_request(self, event: Event, same_as: Hashable | None) -> None:
        """Reading must go on while nothing can be written, so this waits only briefly."""
        if self._prepared and self.log.add(event, same_as) and self.reachable:
            with suppress(StorageError, TimeoutError):
                await asyncio.wait_for(self.writers.run(self.log.flush), LOG_SECONDS)

    async def _sweep(self) -> bool:
        sweep = partial(retention.sweep, self.database, self.settings.retention_days)
        return self._prepared and await self._background.run(sweep)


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
