"""`/docs`: Swagger UI from local files, under a content security policy."""

import base64
import hashlib
import html
import re
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse

from demur.http.limits import same_for_all
from demur.http.rendering import CONTENT_SECURITY_POLICY

ASSETS = "/static/swagger"

router = APIRouter(include_in_schema=False)


@router.get("/docs")
@same_for_all
async def show(request: Request) -> HTMLResponse:
    root = request.scope.get("root_path", "")
    page = get_swagger_ui_html(
        openapi_url=f"{root}/openapi.json",
        title="API · Demur",
        swagger_js_url=f"{root}{ASSETS}/swagger-ui-bundle.js",
        swagger_css_url=f"{root}{ASSETS}/swagger-ui.css",
        swagger_favicon_url=f"{root}/static/icon.svg",
        # It would otherwise send the schema's address to an outside validator.
        swagger_ui_parameters={"validatorUrl": None},
    )
    (script,) = re.findall(rb"<script>(.*?)</script>", page.body, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script).digest()).decode()
    sources = f"script-src 'self' 'sha256-{digest}'; style-src 'self' 'unsafe-inline'"
    link = f'<a href="{html.escape(root)}/">&larr; Back to Demur</a>'
    way_back = f'<nav class="swagger-ui"><p class="wrapper">{link}</p></nav>'
    return HTMLResponse(
        bytes(page.body).decode().replace("<body>", f"<body>{way_back}"),
        headers={"Content-Security-Policy": f"{CONTENT_SECURITY_POLICY}; {sources}"},
    )


def declare_keys(app: FastAPI) -> None:
    """Add keys to the OpenAPI document. FastAPI cannot see them: a middleware checks them."""
    describe = app.openapi

    def with_keys() -> dict[str, Any]:
        schema = describe()
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"key": []}, {}]
        return schema

    app.openapi = with_keys  # type: ignore[method-assign]
