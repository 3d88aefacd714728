"""Refusing an option that would change nothing, since a misspelt policy would mean the default."""

from collections.abc import Collection, Iterable

from fastapi import Request, params
from fastapi.dependencies.utils import get_flat_params
from fastapi.routing import APIRoute

from demur.core.errors import OptionError

# It says who the caller is, so a client may add it to every request.
ALWAYS_ALLOWED = {"reviewer"}


def refuse_unknown(kind: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            choices = f"choose among {', '.join(sorted(known))}" if known else "there are none"
            raise OptionError(f"Unknown {kind} '{name[:80]}'; {choices}.", code="invalid_request")


def check_query(request: Request) -> None:
    """Refuse the query parameters that the request's route does not declare."""
    if given := request.query_params.keys() - ALWAYS_ALLOWED:
        refuse_unknown("query parameter", given, _query_names(request.scope["route"]))


async def checked_query(request: Request) -> None:
    """The same as a dependency, which FastAPI would run in a thread if it were not async."""
    check_query(request)


def _query_names(route: APIRoute) -> set[str]:
    """Those that FastAPI reads for the route, and those that the route reads itself."""
    elsewhere = (params.Path, params.Header, params.Cookie)
    fields = get_flat_params(route.dependant)
    names = {field.alias for field in fields if not isinstance(field.field_info, elsewhere)}
    own = (route.openapi_extra or {}).get("parameters", ())
    return names | {parameter["name"] for parameter in own if parameter["in"] == "query"}
