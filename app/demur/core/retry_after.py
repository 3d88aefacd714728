"""The Retry-After header, which both the clients and the webhook's sender heed."""

import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx


def seconds_asked_for(response: httpx.Response) -> float:
    """The header holds either seconds or a date. Without a sound one, this is 0."""
    value = response.headers.get("retry-after", "").strip()
    if value.isascii() and value.isdecimal():
        return float(value)
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0
