"""`/sign-in`: a key is traded for a cookie, so that no page or script has to hold it."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, Request
from fastapi.responses import RedirectResponse, Response
from sqlalchemy import Connection

from demur.access import keys
from demur.http.access import COOKIE, SIGN_IN, SIGN_OUT
from demur.http.bodies import SmallBodyRoute
from demur.http.dependencies import ServiceDependency, caller_of
from demur.http.limits import same_for_all
from demur.http.rendering import render
from demur.review import claims

PAGES = r"review|review/cases|learning|monitor|models|models/report|docs|v1/models/[^/?#\\]+/report"
OWN_PAGE = re.compile(rf"/({PAGES})?(\?[!-~]*)?")

router = APIRouter(include_in_schema=False, route_class=SmallBodyRoute)


@router.get(SIGN_IN)
async def show(
    request: Request, next: str = "/", lost: bool = False, left: bool = False
) -> Response:
    return render(request, "sign_in.html", next=next, refused=False, lost=lost, left=left)


@router.post(SIGN_IN)
async def sign_in(
    request: Request, service: ServiceDependency, key: Annotated[str, Form()] = "", next: str = "/"
) -> Response:
    review, root = service.review, request.scope.get("root_path", "")
    found = await review.readers.run(lambda: review.keyring.find_afresh(keys.digest(key.strip())))
    if found is None:
        return render(request, "sign_in.html", 403, next=next, refused=True, lost=False, left=False)
    token = await review.write(lambda connection: keys.start_session(connection, found))
    response = RedirectResponse(root + (next if OWN_PAGE.fullmatch(next) else "/"), 303)
    # The origin is right even behind a proxy that does not pass the scheme on.
    https = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    response.set_cookie(
        COOKIE, token, keys.SESSION_SECONDS, path=root or "/", secure=https, httponly=True
    )
    return response


@router.post(SIGN_OUT)
@same_for_all
async def sign_out(request: Request, service: ServiceDependency) -> Response:
    review, root = service.review, request.scope.get("root_path", "")
    token = request.cookies.get(COOKIE)
    if review.keyring.required and token:
        caller = caller_of(request)

        def leave(connection: Connection) -> None:
            keys.end_session(connection, token)
            claims.release_all(connection, caller.name)

        await review.write(leave)
    response = RedirectResponse(f"{root}{SIGN_IN}?left=true", 303)
    response.delete_cookie(COOKIE, path=root or "/")
    return response
