"""One request with its retries, written once for both the blocking and the asyncio client.

A plan is a generator that does no input or output itself. It yields a `Call`, and is sent the
response or the network error; or it yields a number of seconds, and is resumed after that wait.
"""

import random
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from demur.core.errors import (
    DemurError,
    ImageError,
    LimitError,
    NotFoundError,
    OptionError,
    ServiceError,
)
from demur.core.retry_after import seconds_asked_for

# The statuses of a busy service, and of a proxy whose replica is down.
WORTH_RETRYING = frozenset((408, 429, 500, 502, 503, 504))
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 10
IMAGE_CODES = frozenset(("empty_file", "damaged_image", "unreadable_image", "multiple_frames"))
KIND_BY_STATUS = {404: NotFoundError, 413: LimitError, 415: ImageError, 422: OptionError}


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    options: dict[str, Any] = field(default_factory=dict)


Result = TypeVar("Result")
Reply = TypeVar("Reply", bound=BaseModel)
Outcome = httpx.Response | httpx.RequestError | None
Plan = Generator[Call | float, Outcome, Result]


@dataclass(frozen=True)
class Done(Generic[Result]):
    result: Result


def advance(plan: Plan[Result], outcome: Outcome) -> Call | float | Done[Result]:
    """The plan's next step. StopIteration becomes `Done`, since asyncio cannot pass it on."""
    try:
        return plan.send(outcome)
    except StopIteration as end:
        return Done(end.value)


class Problem(BaseModel):
    status: int
    code: str
    detail: str

    def error(self) -> DemurError:
        """The error, of the class that a local model would have raised."""
        by_status = KIND_BY_STATUS.get(self.status, ServiceError)
        kind = ImageError if self.code in IMAGE_CODES else by_status
        return kind(self.detail, code=self.code)


def connection_options(url: str, key: str | None, timeout: float) -> dict[str, Any]:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL:
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host:
        raise OptionError("The service's URL must be http://HOST[:PORT][/PREFIX], or https.")
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise OptionError("The key holds a character that no key has.")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return {"base_url": address, "headers": headers, "timeout": timeout}


def exchange(call: Call, kind: type[Reply], retry_seconds: float) -> Plan[Reply]:
    return _parsed((yield from fetch(call, retry_seconds)), kind)


def fetch(call: Call, retry_seconds: float) -> Plan[httpx.Response]:
    """`call` must be safe to repeat: a GET, or one that carries an Idempotency-Key."""
    deadline, backoff = None, FIRST_PAUSE_SECONDS
    while True:
        outcome = yield call
        if isinstance(outcome, httpx.Response):
            if outcome.is_success:
                return outcome
            error, asked = _refusal(outcome), seconds_asked_for(outcome)
            if outcome.status_code not in WORTH_RETRYING:
                raise error
        else:
            cause = str(outcome).rstrip(".") or type(outcome).__name__
            error = ServiceError(f"The service cannot be reached: {cause}.", code="unreachable")
            asked = 0
        # Counted from the first failure, or a try that timed out would leave no time for another.
        deadline = deadline or time.monotonic() + retry_seconds
        # The pause is random so that clients refused together do not all retry together.
        pause = asked + random.uniform(backoff / 2, backoff)
        if time.monotonic() + pause > deadline:
            raise error
        yield pause
        backoff = min(2 * backoff, LONGEST_PAUSE_SECONDS)


def _parsed(response: httpx.Response, kind: type[Reply]) -> Reply:
    try:
        return kind.model_validate_json(response.content)
    except ValidationError as error:
        raise ServiceError("The reply is not Demur's.", code="unexpected_reply") from error


def _refusal(response: httpx.Response) -> DemurError:
    try:
        return Problem.model_validate_json(response.content).error()
    except ValidationError:
        detail = f"The service, or a proxy before it, answered with status {response.status_code}."
        if response.status_code == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
            return LimitError(detail, code="request_too_large")
        return ServiceError(detail, code="unexpected_reply")
