"""Keeping a caller who is limited to tags, such as `site:north`, from all other images.

A route says how it does so with one of the three decorators here. One that has none refuses such a
caller, so that a new route shows nothing by mistake.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar

from fastapi import Request
from fastapi.routing import iter_route_contexts
from starlette.routing import Match

from demur.core.errors import ForbiddenError
from demur.core.tags import describe_part
from demur.http.dependencies import limit_of, service_of
from demur.review.stored_cases import require_within

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])
Declaration = Literal["within_limit", "own_case_only", "same_for_all"]

DECLARED: dict[object, Declaration] = {}


def within_limit(endpoint: Endpoint) -> Endpoint:
    """The route narrows all that it reads and writes, by `limit_of`, `part_for` or `Part`."""
    DECLARED[endpoint] = "within_limit"
    return endpoint


def own_case_only(endpoint: Endpoint) -> Endpoint:
    """The route is about the case `{id}` alone, and is not reached with another site's."""
    DECLARED[endpoint] = "own_case_only"
    return endpoint


def same_for_all(endpoint: Endpoint) -> Endpoint:
    """The route tells nothing of any image, and changes nothing for anyone else."""
    DECLARED[endpoint] = "same_for_all"
    return endpoint


def beyond_limit(limit: str) -> ForbiddenError:
    return ForbiddenError(
        f"This concerns all images, and you are limited to {describe_part(limit)}.",
        code="beyond_limit",
    )


async def admit_limited(request: Request) -> None:
    """Refuse a limited caller, unless the route that the request is for honours the limit."""
    limit, review = limit_of(request), service_of(request).review
    for route in iter_route_contexts(request.app.routes):
        match, found = route.matches(request.scope)
        if match != Match.FULL:
            continue
        declared = DECLARED.get(route.endpoint)
        if declared is None and route.path != request.app.openapi_url:
            raise beyond_limit(limit)
        if declared == "own_case_only" and review.stores:
            case_id = found["path_params"]["id"]
            await review.read(partial(require_within, case_id=case_id, part=limit))
        return
