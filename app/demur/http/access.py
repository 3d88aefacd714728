"""Checks each request's host, key and origin, so that no route is open by mistake."""

import functools
import ipaddress
import re
import socket
from fnmatch import fnmatchcase
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import RedirectResponse, Response
from fastapi.security.utils import get_authorization_scheme_param
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demur.access import keys
from demur.access.keyring import is_loopback
from demur.access.keys import Caller
from demur.core.errors import DemurError, ForbiddenError
from demur.http.dependencies import CALLER
from demur.http.limits import admit_limited
from demur.http.problems import Problem, route_path, wants_page
from demur.serving.service import Service
from demur.serving.stored_state import StoredState

PROBES = ("/livez", "/readyz", "/v2/health/live", "/v2/health/ready")
SIGN_IN = "/sign-in"
SIGN_OUT = "/sign-out"
COOKIE = "demur_session"
SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
FORWARDING = ("forwarded", "via", "x-forwarded-for", "x-forwarded-proto", "x-real-ip")
ANYONE = Caller("anonymous", "admin", "open")
HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]*)?")
# Each is added unless the route has set its own.
HEADERS = {
    b"content-security-policy": b"default-src 'none'; frame-ancestors 'none'; sandbox",
    b"x-content-type-options": b"nosniff",
    b"referrer-policy": b"same-origin",
    b"cross-origin-resource-policy": b"same-origin",
    b"cache-control": b"no-store",
}
STATIC_HEADERS = HEADERS | {b"cache-control": b"no-cache"}


class AccessMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope)
        path = route_path(request)
        static = path.startswith("/static/")

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                given = list(message.get("headers", ()))
                names = {name for name, _ in given}
                usual = (STATIC_HEADERS if static else HEADERS).items()
                message["headers"] = given + [pair for pair in usual if pair[0] not in names]
            await send(message)

        app = self._app
        try:
            if path not in PROBES:
                await _admit(request, public=static or f"{path}/".startswith(f"{SIGN_IN}/"))
        except DemurError as error:
            app = _refusal(request, error)
        await app(scope, receive, send_with_headers)


async def _admit(request: Request, *, public: bool) -> None:
    service: Service = request.app.state.service
    header = request.headers.get("host", "").lower()
    host = _known_host(header, (*service.settings.allowed_hosts, service.settings.host.lower()))
    caller = None if public else await _identify(request, service.review, host)
    if request.method not in SAFE_METHODS and (caller is None or caller.by != "key"):
        by_cookie = bool(caller and caller.by == "session")
        if by_cookie or request.headers.get("origin") not in service.settings.cors_origins:
            _refuse_other_sites(request, header, by_cookie=by_cookie)
    request.scope[CALLER] = caller
    if caller and caller.limit:
        await admit_limited(request)


@functools.lru_cache(maxsize=64)
def _known_host(header: str, allowed: tuple[str, ...]) -> str:
    """The host, if it is an address or an allowed name. This stops DNS rebinding."""
    match = HOST.fullmatch(header)
    host = (match[1] or match[2].removesuffix(".")) if match else ""
    names = ("localhost", socket.gethostname().lower(), *allowed)
    if _is_address(host) or (host and any(fnmatchcase(host, name) for name in names)):
        return host
    raise DemurError(
        f"This service does not answer to the host name '{host[:100]}'; "
        "its operator can add that to DEMUR_ALLOWED_HOSTS.",
        code="unknown_host",
    )


@functools.lru_cache(maxsize=64)
def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


async def _identify(request: Request, review: StoredState, host: str) -> Caller:
    keyring = review.keyring
    if keyring.turned_off or (not keyring.required and _is_local(request, host)):
        return ANYONE
    scheme, secret = get_authorization_scheme_param(request.headers.get("authorization"))
    if scheme.lower() == "bearer":
        digest = keys.digest(secret.strip())
        key = keyring.find(digest) or await review.readers.run(lambda: keyring.find_afresh(digest))
        if key is None:
            raise DemurError("The key is unknown or revoked.", code="invalid_key")
        return Caller(key.name, key.role, "key", key.part)
    token = request.cookies.get(COOKIE)
    key = await review.readers.run(lambda: keyring.find_by_session(token)) if token else None
    if key:
        return Caller(key.name, key.role, "session", key.part)
    raise DemurError(
        "Send a key as 'Authorization: Bearer KEY'; `demur keys create` makes one.",
        code="key_required",
    )


def _is_local(request: Request, host: str) -> bool:
    """Whether the request came straight to a loopback address, and not through a proxy."""
    headers = request.headers
    address, _ = request.scope.get("server") or ("", None)
    # A bare `proxy_pass` in nginx adds no header, but speaks HTTP/1.0, as hardly any client does.
    proxied = request.scope["http_version"] == "1.0" or any(name in headers for name in FORWARDING)
    return not proxied and is_loopback(host) and is_loopback(address)


def _refuse_other_sites(request: Request, host_header: str, *, by_cookie: bool) -> None:
    """Refuse a request that another site's page made, going by headers that no page can set."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site:
        own = site in ("same-origin", "none")
    elif origin:
        own = origin.lower().partition("://")[2] == host_header
    else:
        own = not by_cookie
    if not own:
        raise ForbiddenError("A request from another site needs a key.", code="cross_site")


def _refusal(request: Request, error: DemurError) -> Response:
    if error.code != "key_required" or not wants_page(request):
        return Problem.from_error(error).response(request)
    path, query = route_path(request), request.scope["query_string"].decode("latin-1")
    wanted = {"next": path + (f"?{query}" if query else "")}
    if path == SIGN_OUT:
        wanted = {"left": "true"}
    elif request.method != "GET":
        wanted["lost"] = "true"
    root = request.scope.get("root_path", "")
    return RedirectResponse(f"{root}{SIGN_IN}?{urlencode(wanted)}", 303)
