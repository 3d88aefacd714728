"""The threads that do image work, so that the event loop stays free."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from demur.runtime.threads import usable_cores
from demur.serving.backlog import CallerLeftError, HasLeft

Result = TypeVar("Result")


class Workers:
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
