"""Reading many files on several threads."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from demur.core.errors import DemurError
from demur_training.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")

FILES_AT_ONCE = 128


def for_each(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    description: str,
    *,
    threaded: bool = True,
    at_once: int = FILES_AT_ONCE,
) -> Iterator[Result | DemurError]:
    """Yield each result or failure in order. At most `at_once` of them wait in memory."""

    def attempt(item: Item) -> Result | DemurError:
        try:
            return work(item)
        except DemurError as error:
            return error.detached()

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        for start in progress(range(0, len(items), at_once), description):
            chunk = items[start : start + at_once]
            yield from pool.map(attempt, chunk) if threaded else map(attempt, chunk)
