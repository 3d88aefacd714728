"""What a route may ask of a request: its caller, the service, and whether its options exist."""

from collections.abc import Collection, Iterable
from typing import Annotated, Any

from fastapi import Depends, Query, Request, params
from fastapi.dependencies.utils import get_flat_params
from fastapi.routing import APIRoute

from demur.access.keys import Caller, Role, checked_name
from demur.core.errors import ForbiddenError, NotFoundError, OptionError
from demur.core.tags import GivenTags, describe_part, read_part, tags_of
from demur.serving.capacity import Reservation
from demur.serving.service import Service
from demur.serving.stored_state import StoredState

# Where the access middleware leaves the caller in a request's scope.
CALLER = "demur.caller"

# It says who the caller is, so a client may add it to every request.
ALWAYS_ALLOWED = {"reviewer"}

# Where a request's scope holds its reservation.
RESERVATION = "demur.reservation"


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _service(request: Request) -> Service:
    """FastAPI would run a dependency in a thread if it were not async."""
    return service_of(request)


ServiceDependency = Annotated[Service, Depends(_service)]


async def _review(service: ServiceDependency) -> StoredState:
    if not service.review.stores:
        raise NotFoundError(
            "This service keeps no cases: DEMUR_STORAGE is off.", code="storage_off"
        )
    return service.review


ReviewDependency = Annotated[StoredState, Depends(_review)]


def reservation_of(request: Request) -> Reservation:
    reservation: Reservation = request.scope[RESERVATION]
    return reservation


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope[CALLER]
    return caller


def limit_of(request: Request) -> str:
    """The part of the traffic that the caller may see. It is empty for all traffic."""
    return caller_of(request).limit


def part_for(request: Request, tags: GivenTags) -> str:
    """The part that these tags name, together with those that the caller is limited to."""
    asked, limit = read_part(tags), limit_of(request)
    if not limit:
        return asked
    own = tags_of(limit)
    if any(own.get(name, value) != value for name, value in tags_of(asked).items()):
        raise ForbiddenError(f"You are limited to {describe_part(limit)}.", code="beyond_limit")
    return read_part([asked, limit])


def retry_key_of(request: Request, idempotency_key: str | None) -> tuple[str, str] | None:
    """Each caller has keys of their own."""
    return (caller_of(request).name, idempotency_key) if idempotency_key else None


def require_role(request: Request, *roles: Role) -> None:
    caller = caller_of(request)
    if not caller.may(*roles):
        wanted = " or ".join([*roles, "admin"])
        raise ForbiddenError(f"This needs the role {wanted}; you have {caller.role}.")


def needs(*roles: Role) -> Any:
    """A dependency that lets in these roles, and admins."""

    async def check(request: Request) -> None:
        require_role(request, *roles)

    return Depends(check)


def blind_for(request: Request) -> str | None:
    """The caller's name if the model's opinion must be hidden from them, as from a reviewer."""
    caller = caller_of(request)
    return caller.name if caller.role == "review" else None


async def _reviewer(
    request: Request,
    reviewer: Annotated[
        str | None, Query(description="Who you are, on a service that asks for no key.")
    ] = None,
) -> str:
    caller = caller_of(request)
    if caller.by == "session" and reviewer not in (None, caller.name):
        # Otherwise what one person chose in an old tab would become the next person's verdict.
        raise ForbiddenError(
            f"{caller.name} has signed in since this page was opened. Reload it, or sign in again.",
            code="another_person",
        )
    return checked_name(reviewer) if reviewer and caller.by == "open" else caller.name


Reviewer = Annotated[str, Depends(_reviewer)]


async def _part(
    request: Request,
    tag: Annotated[
        list[str] | None, Query(description="NAME:VALUE. Only images that have each of these tags.")
    ] = None,
) -> str:
    return part_for(request, tag)


Part = Annotated[str, Depends(_part)]


def refuse_unknown(kind: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse an option that would change nothing: a misspelt policy would mean the default."""
    for name in given:
        if name not in known:
            choices = f"choose among {', '.join(sorted(known))}" if known else "there are none"
            raise OptionError(f"Unknown {kind} '{name[:80]}'; {choices}.", code="invalid_request")


def check_query(request: Request) -> None:
    """Refuse the query parameters that the request's route does not declare."""
    given = request.query_params.keys() - ALWAYS_ALLOWED
    if given:
        refuse_unknown("query parameter", given, _query_names(request.scope["route"]))


async def checked_query(request: Request) -> None:
    """The same as a dependency."""
    check_query(request)


def _query_names(route: APIRoute) -> set[str]:
    """Those that FastAPI reads for the route, and those that the route reads itself."""
    elsewhere = (params.Path, params.Header, params.Cookie)
    fields = get_flat_params(route.dependant)
    names = {field.alias for field in fields if not isinstance(field.field_info, elsewhere)}
    own = (route.openapi_extra or {}).get("parameters", ())
    return names | {parameter["name"] for parameter in own if parameter["in"] == "query"}
