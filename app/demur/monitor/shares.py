"""A count as a share, with its interval."""

from demur.core.stats import exact_interval
from demur.monitor.schemas import Share


def share(count: int, of: int) -> Share:
    low, high = exact_interval(count, of)
    return Share(count=count, of=of, rate=count / of if of else None, low=low, high=high)
