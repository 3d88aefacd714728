"""What a route may ask about its caller, whom the access middleware has identified."""

from typing import Annotated, Any

from fastapi import Depends, Query, Request

from demur.access.keys import Caller, Role, checked_name
from demur.core.errors import ForbiddenError

CALLER = "demur.caller"


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope[CALLER]
    return caller


def require_role(request: Request, *roles: Role) -> None:
    if not (caller := caller_of(request)).may(*roles):
        wanted = " or ".join([*roles, "admin"])
        raise ForbiddenError(f"This needs the role {wanted}; your key has {caller.role}.")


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
    return checked_name(reviewer) if reviewer and caller.by == "open" else caller.name


Reviewer = Annotated[str, Depends(_reviewer)]
