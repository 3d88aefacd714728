"""Putting requests in the log of events.

Every request that succeeds is logged before its reply leaves, unless its route is in `UNLOGGED`. So
a new route cannot be forgotten. Until `ACTIONS` names it, its action is `request`.
"""

import re
from urllib.parse import unquote

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demur.access.keys import NAME_LENGTH, Caller
from demur.core.text import repaired
from demur.http.dependencies import CALLER, service_of
from demur.review.stored_cases import ID_PATTERN
from demur.storage.events import Event

# Where a request's scope holds what `log_as` was told.
LOGGED_AS = "demur.logged_as"

ACTIONS = {
    "GET /v1/cases": "cases.searched",
    "GET /review/cases": "cases.searched",
    "GET /learning": "cases.searched",
    "GET /monitor/unknown": "cases.searched",
    "GET /v1/cases/{id}": "case.opened",
    "GET /v1/cases/{id}/mask": "case.opened",
    "GET /review/cases/{id}/mask": "case.opened",
    "GET /v1/cases/{id}/preview": "image.opened",
    "POST /v1/cases/{id}/opinion": "opinion.opened",
    "POST /review/cases/{id}/similar": "opinion.opened",
    "POST /review/cases/{id}/heatmap": "opinion.opened",
    "GET /v1/groups/{name:path}": "group.opened",
    "GET /v1/answers": "answers.searched",
    "GET /v1/answers/{id}": "answer.opened",
    "GET /v1/events": "events.searched",
    "GET /v1/cases/{id}/image": "image.exported",
    "GET /review/verdicts.csv": "verdicts.exported",
    "GET /review/counts.csv": "counts.exported",
    "GET /v1/models/{name}/label-studio/tasks.json": "cases.exported",
    "GET /v1/models/{name}/hold/answers.csv": "answers.exported",
    "GET /v1/audit-report": "report.exported",
    "POST /v1/cases/{id}/verdict": "verdict.given",
    "POST /v1/cases/{id}/undo": "verdict.undone",
    # A route of a nested router knows its path only from that router on.
    "POST /labels": "labels.given",
    "POST /v1/labels/file": "labels.given",
    "POST /learning/labels": "labels.given",
    "POST /models/{name}/classes": "classes.changed",
    "DELETE /v1/models/{name}/classes": "classes.changed",
    "POST /learning/classes": "classes.changed",
}
# The same request is logged once an hour for these, and every time for the others.
LOOKING = (".opened", ".searched")

_IN_THE_LEDGER = (
    *("POST /", "POST /v1/predict", "POST /v1/predict/batch", "POST /v1/assess"),
    "POST /v1/predict/study",
    *("POST /v2/models/{name}/infer", "POST /v2/models/{name}/versions/{version}/infer"),
)
# With the change itself, or through `log_as`.
_LOGGED_ELSEWHERE = (
    *("DELETE /v1/cases/{id}", "DELETE /v1/answers", "DELETE /v1/groups/{name:path}"),
    *("POST /v1/models/{name}/hold", "DELETE /v1/models/{name}/hold"),
    *("POST /v1/models/{name}/versions", "POST /v1/models/{name}/error-target"),
    *("POST /v1/models/{name}/promote", "POST /v1/models/{name}/rollback"),
    *("POST /v1/models/{name}/dismiss", "POST /v1/models/{name}/retrain"),
    *("DELETE /v1/job", "POST /models", "POST /v1/cases/claim"),
)
_SHOWING_NO_CASE = (
    *("GET /", "GET /review", "GET /monitor", "GET /docs", "GET /metrics", "GET /v1/stats"),
    *("GET /models", "GET /models/job", "GET /models/report", "GET /v1/job"),
    *("GET /learning/labels", "GET /learning/classes", "POST /masks.zip", "POST /sign-out"),
    *("GET /review/cases/{id}/empty-mask", "POST /review/cases/{id}/mask"),
    *("GET /v1/models", "GET /v1/models/{name}", "GET /v1/models/{name}/report"),
    *("GET /v1/models/{name}/versions", "GET /v1/models/{name}/hold"),
    *("GET /v1/models/{name}/label-studio/config.xml", "POST /v1/cases/{id}/release"),
    *("GET /v2", "GET /v2/models/{name}", "GET /v2/models/{name}/ready"),
    *("GET /v2/models/{name}/versions/{version}", "GET /v2/models/{name}/versions/{version}/ready"),
    "GET /openapi.json",
)
UNLOGGED = frozenset((*_IN_THE_LEDGER, *_LOGGED_ELSEWHERE, *_SHOWING_NO_CASE))
# The log says which of these narrowed a request, and never what they were.
FILTERS = ("reference", "group", "tag", "state", "audit", "since", "until")


def log_as(request: Request, action: str, subject: str | None = None, **details: object) -> None:
    """For a route whose action, or whose cases, are not known from its address."""
    request.scope[LOGGED_AS] = action, subject, details


def actor_of(request: Request) -> str:
    """The caller's name or, on a service without keys, any name that they gave."""
    caller: Caller = request.scope[CALLER]
    chosen = request.query_params.get("reviewer") or unquote(
        request.cookies.get("demur_reviewer", "")
    )
    return repaired(chosen)[:NAME_LENGTH] if chosen and caller.by == "open" else caller.name


class EventLogMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_once_logged(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] < 400:
                await _log(Request(scope))
            await send(message)

        # Probes, static files and the sign-in page have no caller.
        await self._app(scope, receive, send_once_logged if scope.get(CALLER) else send)


async def _log(request: Request) -> None:
    scope = request.scope
    if "route" not in scope:
        return
    route = f"{request.method} {scope['route'].path}"
    if route in UNLOGGED and LOGGED_AS not in scope:
        return
    # Of the address, only an id and a served model's name are sure to name no patient.
    named = request.path_params.get("id", "")
    subject = named if re.fullmatch(ID_PATTERN, named) else None
    action, subject, details = scope.get(LOGGED_AS) or (ACTIONS.get(route, "request"), subject, {})
    service, query = service_of(request), request.query_params
    model = request.path_params.get("name") if "/models/" in route else query.get("model")
    filters = [name for name in FILTERS if query.get(name)]
    event = Event(
        actor_of(request),
        action,
        model if model in service.models.predictors else None,
        {"route": route} | ({"filters": filters} if filters else {}) | details,
        subject,
    )
    asked_for = subject or (scope["path"], query.get("reference"), query.get("group"))
    same_as = hash((event.actor, action, asked_for))
    await service.review.log_request(event, same_as if action.endswith(LOOKING) else None)
