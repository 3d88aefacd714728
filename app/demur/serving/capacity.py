"""The work that the service has taken on, bounded in images, bytes and threads."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from demur.core.errors import DemurError
from demur.images import ImageLimits
from demur.runtime.threads import usable_cores

HasLeft = Callable[[], Awaitable[bool]]

Result = TypeVar("Result")


class CallerLeftError(DemurError):
    code = "caller_left"

    def __init__(self) -> None:
        super().__init__("The caller closed the connection.")


class Backlog:
    """The totals of all requests. One that is alone is always let in, whatever its size."""

    def __init__(self, most_images: int, most_bytes: float) -> None:
        self.most_images, self.most_bytes = most_images, most_bytes
        self.images = self.size = self.decoders = 0
        self.lock = threading.Condition()

    def refuse_if_full(self) -> None:
        """Asked before an upload is read, to spare the caller from sending it."""
        if self.images >= self.most_images:
            raise _overloaded("images")


class Reservation:
    """The images and bytes that one request holds."""

    def __init__(self, backlog: Backlog, has_left: HasLeft) -> None:
        self._backlog, self.has_left = backlog, has_left
        self.images = self.size = 0
        self._replying = False

    def take(self, *, images: int = 0, size: int = 0) -> None:
        """Reserve more, or raise if there is no room. Negative amounts are given back."""
        total = self._backlog
        with total.lock:
            others_have_images = self.images < total.images
            others_have_bytes = self.size < total.size
            if images > 0 and others_have_images and total.images + images > total.most_images:
                raise _overloaded("images")
            if size > 0 and others_have_bytes and total.size + size > total.most_bytes:
                raise _overloaded("image data")
            # A thread that the request gave up on may get here late, and nobody would give it back.
            if not self._replying:
                self._add(images, size)

    def hold_only(self, size: int) -> None:
        """The work is over, and only that many bytes of its reply are still in memory."""
        with self._backlog.lock:
            self._replying = True
            self._add(-self.images, size - self.size)

    def _add(self, images: int, size: int) -> None:
        for holder in (self, self._backlog):
            holder.images += images
            holder.size += size

    @contextmanager
    def decoding(self, limits: ImageLimits) -> Iterator[ImageLimits]:
        """Limits that also reserve, from an image's header, the memory to decode it. May block."""
        total, reserved = self._backlog, 0

        def reserve(size: int) -> None:
            nonlocal reserved
            with total.lock:
                # Memory that other images are being decoded in is soon free, so wait for it.
                while not reserved and total.decoders and total.size + size > total.most_bytes:
                    total.lock.wait()
                if size > reserved:
                    self.take(size=size - reserved)
                    total.decoders += 0 if reserved else 1
                    reserved = size

        try:
            yield replace(limits, reserve=reserve)
        finally:
            if reserved:
                with total.lock:
                    self.take(size=-reserved)
                    total.decoders -= 1
                    total.lock.notify_all()


def _overloaded(what: str) -> DemurError:
    message = f"The service holds all the {what} that it can; try again shortly."
    return DemurError(message, code="overloaded")


class Workers:
    """The threads that do image work, so that the event loop stays free."""

    def __init__(self) -> None:
        # More threads than cores would only hold more decoded images in memory.
        count = min(usable_cores(), 8)
        self._free = asyncio.Semaphore(count)
        self._threads = ThreadPoolExecutor(count, "demur-decode")

    async def run(self, work: Callable[[], Result], has_left: HasLeft | None = None) -> Result:
        """Wait for a free thread. The work is dropped if its caller has left by then."""
        async with self._free:
            if has_left and await has_left():
                raise CallerLeftError
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
