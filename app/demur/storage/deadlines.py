"""A time limit on work with the database, so that a frozen or locked one cannot hang the service.

Commands set no deadline, since a migration or a backup may rightly take long.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import TypeVar

from demur.core.errors import StorageError

# A commit that began in time may end late. This share of the time is added for that.
GRACE = 0.2
TOO_SLOW = "The database did not answer in time; try again later."

Result = TypeVar("Result")
_DEADLINE: ContextVar[float | None] = ContextVar("deadline", default=None)


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Transactions in this block stop waiting after that long, and then do not commit."""
    token = _DEADLINE.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def seconds_left() -> float | None:
    """None if there is no deadline, and 0 once it has passed."""
    deadline = _DEADLINE.get()
    return None if deadline is None else max(0, deadline - time.monotonic())


def require_time_left() -> float | None:
    left = seconds_left()
    if left == 0:
        raise StorageError(TOO_SLOW)
    return left


async def wait_for_thread(outcome: Awaitable[Result], seconds: float) -> Result:
    """Wait for work that has that long. If it is still in a queue by then, it is cancelled."""
    try:
        return await asyncio.wait_for(outcome, seconds * (1 + GRACE))
    except TimeoutError:
        raise StorageError(TOO_SLOW) from None


class DatabaseThreads:
    """Threads for one kind of work with the database, so that it holds up no other kind."""

    def __init__(self, name: str, count: int, seconds: float) -> None:
        self._threads = ThreadPoolExecutor(count, f"demur-{name}")
        self._seconds = seconds

    async def run(self, work: Callable[[], Result]) -> Result:
        """The wait for a free thread counts towards the deadline."""
        with within(self._seconds):
            future = self._threads.submit(copy_context().run, work)
        return await wait_for_thread(asyncio.wrap_future(future), self._seconds)
