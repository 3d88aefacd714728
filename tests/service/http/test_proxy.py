"""A real server behind real nginx, with deploy/nginx.conf."""

import http.client

import httpx
import pytest

from tests.support.data import demur
from tests.support.postgres import free_port
from tests.support.proxy import nginx
from tests.support.review import eventually, ok, problem, send
from tests.support.server import serving_forked

PRIVATE = "/v1/predict?reference=private&group=private"


def test_a_reviewer_signs_in_and_judges_behind_tls(store, tmp_path, browser, capsys):
    database = f"sqlite:///{tmp_path}/cases.sqlite3"
    assert demur("keys", "create", "maria", "--role", "admin", "--database", database) is None
    key = capsys.readouterr().out.strip()
    options = ("--model-store", store, "--database", database)
    with (
        # As under compose, the proxy is not one whose X-Forwarded-Proto is believed.
        serving_forked(*options, FORWARDED_ALLOW_IPS="") as server,
        nginx(server.url, tls=True) as url,
        httpx.Client(base_url=url, verify=False) as program,
        browser.new_context(ignore_https_errors=True) as context,
    ):
        assert problem(program.get("/v1/cases")) == (401, "key_required")
        program.headers["Authorization"] = f"Bearer {key}"
        assert program.get("/v1/cases/").headers["location"] == f"{url}/v1/cases"
        case, page = send(program), context.new_page()
        page.goto(f"{url}/review?case={case}")
        assert page.url.startswith(f"{url}/sign-in?")
        page.fill("[name=key]", key)
        with page.expect_response(f"{url}/v1/cases/{case}/preview*"):
            page.press("[name=key]", "Enter")
        (cookie,) = context.cookies()
        assert (cookie["secure"], cookie["httpOnly"]) == (True, True)

        page.wait_for_selector("#review[aria-busy=false] #stage img")
        page.get_by_role("button", name="green").click()
        page.click("#save")
        verdict = eventually(lambda: ok(program.get(f"/v1/cases/{case}"))["verdict"])
        assert (verdict["label"], verdict["reviewer"]) == ("green", "maria")
        page.get_by_role("button", name="Sign out").click()
        page.wait_for_url(f"{url}/sign-in?left=true")
        assert context.cookies() == []


def test_a_proxy_with_no_settings_does_not_expose_an_open_service(store):
    with (
        serving_forked("--model-store", store) as server,
        nginx(server.url, without="proxy_(set_header|http_version) .*") as url,
    ):
        ok(httpx.get(f"{server.url}/v1/cases"))
        assert problem(httpx.get(f"{url}/v1/cases")) == (401, "key_required")


@pytest.mark.parametrize(("declared_bytes", "status"), [(10**9, 413), (0, 502)])
def test_a_failure_is_logged_without_the_address(capfd, declared_bytes, status):
    with nginx(f"http://127.0.0.1:{free_port()}") as url:
        connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
        headers = {"Content-Length": str(declared_bytes), "Referer": url + PRIVATE}
        connection.request("POST", PRIVATE, headers=headers)
        assert connection.getresponse().status == status
        connection.close()
        logged = []
        eventually(lambda: logged.append(capfd.readouterr().err) or f" {status}" in "".join(logged))
    assert "private" not in "".join(logged) + capfd.readouterr().err
