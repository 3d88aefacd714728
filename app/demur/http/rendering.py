"""Templates, static files, and what the pages show."""

import mimetypes
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse

from demur.core.costs import money, saving
from demur.core.labels import by_class, in_words
from demur.http.hold_notices import hold_notices
from demur.tasks import SMALL_TRUTH_FIELDS, TASKS

STATIC = Path(__file__).parents[1] / "web" / "static"
# Each task's folder has its own templates and static files.
TASK_FOLDERS = Path(__file__).parents[1] / "tasks"
# The files under each address. A longer address must be mounted before a shorter one.
STATIC_FOLDERS = {
    **{f"/static/tasks/{name}": TASK_FOLDERS / name / "static" for name in TASKS},
    "/static": STATIC,
}
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' data: blob:; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'none'"
)
# Starlette asks `mimetypes` for a file's type, and that asks the system. Some Windows registries
# call a script text/plain, which a browser then refuses to run.
MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".jpg": "image/jpeg",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
for suffix, media_type in MEDIA_TYPES.items():
    mimetypes.add_type(media_type, suffix)


def percent(value: float | None) -> str:
    """A share as a percentage. Only exactly 0 and 1 are shown as 0% and 100%."""
    if value is None:
        return "n/a"
    if 0 < value < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < value < 1 else f"{value:.1%}"


def number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return "<0.0001" if 0 < value < 0.0001 else f"{value:.3g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "n/a"
    for unit, size in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def hours(value: float | None) -> str:
    if value is None:
        return "not timed yet"
    return "<0.1" if 0 < value < 0.1 else f"{value:,.1f}"


def count(value: float) -> str:
    return f"{value:,.0f}"


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def moment(value: datetime) -> str:
    return f"{value.day} {value:%b %Y, %H:%M} UTC"


def second(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"


TEMPLATES = Environment(
    loader=FileSystemLoader([Path(__file__).parent / "templates", TASK_FOLDERS]),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals["tasks"] = tuple(TASKS)
TEMPLATES.filters |= {"truth": in_words, "by_class": by_class}
TEMPLATES.filters |= {"money": money, "saving": saving, "hours": hours}
TEMPLATES.globals["truth_fields"] = SMALL_TRUTH_FIELDS
TEMPLATES.filters |= {
    show.__name__: show for show in (percent, number, duration, count, counted, moment, second)
}


def render(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    root = request.scope.get("root_path", "")
    caller = request.scope.get("demur.caller")
    # Someone who has not signed in is told of no model.
    holds = hold_notices(request.app.state.service.review.guards, caller.limit) if caller else []
    return HTMLResponse(
        TEMPLATES.get_template(template).render(root=root, caller=caller, holds=holds, **values),
        status,
        {"Content-Security-Policy": CONTENT_SECURITY_POLICY},
    )
