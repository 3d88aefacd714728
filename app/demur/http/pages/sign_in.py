"""`/sign-in`: a key or an account is traded for a cookie, so that no page has to hold a secret."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote, unquote

from fastapi import APIRouter, Form, Request
from fastapi.responses import RedirectResponse, Response
from pydantic import BaseModel, Field, ValidationError
from sqlalchemy import Connection

from demur.access import accounts, keys
from demur.access.keys import Key
from demur.core.errors import DemurError, ForbiddenError, NotFoundError
from demur.core.tags import tags_of
from demur.http.access import COOKIE, SIGN_IN, SIGN_OUT
from demur.http.bodies import SmallBodyRoute
from demur.http.dependencies import caller_of, service_of
from demur.http.limits import same_for_all
from demur.http.problems import Problem
from demur.http.rendering import render
from demur.review import claims
from demur.storage.events import record_event

if TYPE_CHECKING:
    from demur.access.provider import Provider

PAGES = r"review|review/cases|learning|monitor|models|models/report|docs|v1/models/[^/?#\\]+/report"
OWN_PAGE = re.compile(rf"/({PAGES})?(\?[!-~]*)?")
CALLBACK = f"{SIGN_IN}/callback"
# One for each sign-in that has begun, named after its `state`.
ATTEMPT_COOKIE = "demur_attempt_"
ATTEMPT_SECONDS = 1_800
# A longer address would not fit in that cookie.
LONGEST_NEXT = 1_000
# The provider may still remember whoever left, and the next person must not become them.
LEFT_COOKIE = "demur_left"
LEFT_SECONDS = 365 * 86_400

router = APIRouter(include_in_schema=False, route_class=SmallBodyRoute)


class Attempt(BaseModel):
    """The browser keeps it, so any replica can finish the sign-in, but only for that browser."""

    redirect_uri: str
    code_verifier: str
    nonce: str = Field(min_length=1)
    next: str


@router.get(SIGN_IN)
async def show(
    request: Request, next: str = "/", lost: bool = False, left: bool = False
) -> Response:
    return _page(request, next, lost=lost, left=left)


@router.post(SIGN_IN)
async def sign_in(request: Request, key: Annotated[str, Form()] = "", next: str = "/") -> Response:
    review = service_of(request).review
    found = await review.readers.run(lambda: review.keyring.find_afresh(keys.digest(key.strip())))
    if found is None:
        return _page(request, next, ForbiddenError("That key is unknown or revoked."))
    return await _let_in(request, lambda _: found, next, secure=_is_https(request))


@router.get(f"{SIGN_IN}/account")
async def go_to_provider(request: Request, next: str = "/") -> Response:
    provider, secure = _provider(request), _is_https(request)
    scheme = "https" if secure else "http"
    redirect_uri = f"{scheme}://{request.headers['host']}{_root(request)}{CALLBACK}"
    try:
        begun = await provider.begin(redirect_uri, afresh=LEFT_COOKIE in request.cookies)
    except DemurError as error:
        return _page(request, next, error)
    next = next if len(next) <= LONGEST_NEXT else "/"
    attempt = Attempt.model_validate(begun | {"redirect_uri": redirect_uri, "next": next})
    response = RedirectResponse(begun["url"], 303)
    response.set_cookie(
        ATTEMPT_COOKIE + begun["state"],
        quote(attempt.model_dump_json(), safe=""),
        ATTEMPT_SECONDS,
        path=_root(request) + CALLBACK,
        secure=secure,
        httponly=True,
    )
    return response


@router.get(CALLBACK)
async def return_from_provider(request: Request, state: str = "", code: str = "") -> Response:
    provider, review = _provider(request), service_of(request).review
    try:
        attempt = Attempt.model_validate_json(
            unquote(request.cookies.get(ATTEMPT_COOKIE + state, ""))
        )
    except ValidationError:
        # Back leads here after a sign-in that went well.
        token = request.cookies.get(COOKIE, "")
        if await review.readers.run(lambda: review.keyring.find_by_session(token)):
            return RedirectResponse(f"{_root(request)}/", 303)
        stale = ForbiddenError("That sign-in is over, or began in another browser. Try again.")
        return _page(request, "/", stale)
    try:
        response = await _finish(request, provider, attempt, code)
        response.delete_cookie(LEFT_COOKIE, path=_root(request) + SIGN_IN)
    except DemurError as error:
        response = _page(request, attempt.next, error)
        _ask_afresh_next_time(request, response)
    response.delete_cookie(ATTEMPT_COOKIE + state, path=_root(request) + CALLBACK)
    return response


async def _finish(request: Request, provider: "Provider", attempt: Attempt, code: str) -> Response:
    if not code:
        cause = request.query_params.get("error", "")
        said = f" It said '{cause}'." if re.fullmatch("[a-z_]{1,40}", cause) else ""
        raise ForbiddenError(f"Your organisation did not sign you in.{said}")
    service = service_of(request)
    given = await provider.finish(code, attempt.redirect_uri, attempt.code_verifier, attempt.nonce)

    def shut_out(connection: Connection) -> None:
        keys.withdraw(connection, accounts.digest_of(given))
        record_event(connection, accounts.name_of(given), "session.refused", None)

    try:
        account = accounts.read_account(given, service.settings)
    except ForbiddenError:
        await service.review.write(shut_out)
        raise
    return await _let_in(
        request,
        lambda connection: accounts.store(connection, account),
        attempt.next,
        secure=attempt.redirect_uri.startswith("https:"),
    )


async def _let_in(
    request: Request, find_key: Callable[[Connection], Key], next: str, *, secure: bool
) -> Response:
    review, root = service_of(request).review, _root(request)

    def start(connection: Connection) -> str:
        key = find_key(connection)
        keys.end_session(connection, request.cookies.get(COOKIE, ""))
        details = {"role": key.role, "tags": tags_of(key.part)}
        identity = {"issuer": key.issuer, "subject": key.subject} if key.issuer else {}
        record_event(connection, key.name, "session.started", None, details | identity)
        return keys.start_session(connection, key)

    token = await review.write(start)
    # An account's role or tags may have changed.
    await review.readers.run(review.keyring.refresh)
    response = RedirectResponse(root + (next if OWN_PAGE.fullmatch(next) else "/"), 303)
    response.set_cookie(
        COOKIE, token, keys.SESSION_SECONDS, path=root or "/", secure=secure, httponly=True
    )
    return response


@router.post(SIGN_OUT)
@same_for_all
async def sign_out(request: Request) -> Response:
    review, root = service_of(request).review, _root(request)
    token = request.cookies.get(COOKIE)
    if review.keyring.required and token:
        caller = caller_of(request)

        def leave(connection: Connection) -> None:
            keys.end_session(connection, token)
            claims.release_all(connection, caller.name)
            record_event(connection, caller.name, "session.ended", None)

        await review.write(leave)
    response = RedirectResponse(f"{root}{SIGN_IN}?left=true", 303)
    response.delete_cookie(COOKIE, path=root or "/")
    return response


def _page(
    request: Request,
    next: str,
    error: DemurError | None = None,
    *,
    lost: bool = False,
    left: bool = False,
) -> Response:
    status = Problem.from_error(error).status if error else 200
    has_accounts = service_of(request).review.keyring.provider is not None
    shown = {"next": next, "error": error, "lost": lost, "left": left}
    response = render(request, "sign_in.html", status, has_accounts=has_accounts, **shown)
    if left and has_accounts:
        _ask_afresh_next_time(request, response)
    return response


def _ask_afresh_next_time(request: Request, response: Response) -> None:
    response.set_cookie(
        LEFT_COOKIE, "true", LEFT_SECONDS, path=_root(request) + SIGN_IN, httponly=True
    )


def _provider(request: Request) -> "Provider":
    provider = service_of(request).review.keyring.provider
    if provider is None:
        raise NotFoundError("This service has no sign-in by account: DEMUR_OIDC_ISSUER is not set.")
    return provider


def _root(request: Request) -> str:
    return str(request.scope.get("root_path", ""))


def _is_https(request: Request) -> bool:
    """The page that the request came from tells even if a proxy does not pass the scheme on."""
    headers, own = request.headers, f"https://{request.headers['host']}/"
    schemes = (request.url.scheme, headers.get("x-forwarded-proto"))
    is_from_https = headers.get("origin", "").startswith("https:")
    return "https" in schemes or is_from_https or headers.get("referer", "").startswith(own)
