import re

import pytest
from fastapi.testclient import TestClient

from demur.access import keys
from demur.cli import main
from demur.core.errors import OptionError
from tests.support.both_databases import on_sqlite
from tests.support.review import answer, eventually, ok, post, problem, review_of, send
from tests.support.toy import SURE

EVERYONE = {"predict", "review", "admin"}
PREDICT, REVIEW = {"predict", "admin"}, {"review", "admin"}
ROUTES = {
    "POST /v1/predict": PREDICT,
    "POST /v1/predict/batch": PREDICT,
    "POST /v1/predict/study": PREDICT,
    "POST /v1/assess": PREDICT,
    "GET /v1/models": EVERYONE,
    "GET /v1/models/{name}": EVERYONE,
    "GET /v1/models/{name}/report": EVERYONE,
    "GET /v1/models/{name}/versions": {"admin"},
    "POST /v1/models/{name}/versions": {"admin"},
    "POST /v1/models/{name}/promote": {"admin"},
    "POST /v1/models/{name}/rollback": {"admin"},
    "POST /v1/models/{name}/dismiss": {"admin"},
    "POST /v1/models/{name}/error-target": {"admin"},
    "GET /v1/models/{name}/hold": {"admin"},
    "POST /v1/models/{name}/hold": {"admin"},
    "DELETE /v1/models/{name}/hold": {"admin"},
    "GET /v1/models/{name}/hold/answers.csv": {"admin"},
    "POST /v1/models/{name}/retrain": {"admin"},
    "GET /v1/job": {"admin"},
    "DELETE /v1/job": {"admin"},
    "GET /v1/cases": EVERYONE,
    "GET /v1/cases/{id}": EVERYONE,
    "GET /v1/groups/{name}": EVERYONE,
    "DELETE /v1/cases/{id}": {"admin"},
    "GET /v1/answers": PREDICT,
    "GET /v1/answers/{id}": PREDICT,
    "DELETE /v1/answers": {"admin"},
    "DELETE /v1/groups/{name}": {"admin"},
    "GET /v1/events": {"admin"},
    "GET /v1/audit-report": {"admin"},
    "GET /v1/cases/{id}/image": REVIEW,
    "GET /v1/cases/{id}/preview": REVIEW,
    "GET /v1/cases/{id}/mask": EVERYONE,
    "POST /v1/cases/claim": REVIEW,
    "POST /v1/cases/{id}/release": REVIEW,
    "POST /v1/cases/{id}/opinion": REVIEW,
    "POST /v1/cases/{id}/verdict": REVIEW,
    "POST /v1/cases/{id}/undo": REVIEW,
    "POST /v1/labels": REVIEW,
    "POST /v1/labels/file": REVIEW,
    "POST /v1/models/{name}/classes": {"admin"},
    "DELETE /v1/models/{name}/classes": {"admin"},
    "GET /v1/models/{name}/label-studio/config.xml": REVIEW,
    "GET /v1/models/{name}/label-studio/tasks.json": REVIEW,
    "GET /v1/stats": REVIEW,
    "GET /metrics": EVERYONE,
    "GET /v2": EVERYONE,
    "GET /v2/models/{name}": EVERYONE,
    "GET /v2/models/{name}/ready": EVERYONE,
    "POST /v2/models/{name}/infer": PREDICT,
    "GET /v2/models/{name}/versions/{version}": EVERYONE,
    "GET /v2/models/{name}/versions/{version}/ready": EVERYONE,
    "POST /v2/models/{name}/versions/{version}/infer": PREDICT,
}
PROBES = ("/livez", "/readyz", "/v2/health/live", "/v2/health/ready")
PAGES = {
    "GET /": EVERYONE,
    "POST /": PREDICT,
    "GET /review": REVIEW,
    "GET /review/cases": REVIEW,
    "GET /review/cases/{id}/empty-mask": REVIEW,
    "POST /review/cases/{id}/mask": REVIEW,
    "POST /review/cases/{id}/heatmap": REVIEW,
    "GET /review/cases/{id}/mask": REVIEW,
    "POST /masks.zip": PREDICT,
    "GET /learning": REVIEW,
    "POST /learning/labels": REVIEW,
    "POST /learning/classes": {"admin"},
    "GET /monitor": REVIEW,
    "GET /models": {"admin"},
    "GET /models/job": {"admin"},
    "GET /models/report": {"admin"},
    "POST /models": {"admin"},
    "GET /docs": EVERYONE,
    "GET /openapi.json": EVERYONE,
    "GET /added-later": EVERYONE,
}
BROWSER = {"accept": "text/html", "sec-fetch-site": "same-origin"}


@pytest.fixture
def demur_keys(database_url, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["keys", *arguments, "--database", database_url])
        return exit.value.code or capsys.readouterr().out.strip()

    return run


@pytest.fixture
def issued(demur_keys):
    return {role: demur_keys("create", f"{role} 1", "--role", role) for role in EVERYONE}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_every_route_but_the_probes_needs_its_role(issued, make_client):
    client = make_client()
    paths = client.app.openapi()["paths"]
    declared = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    assert declared - {f"GET {probe}" for probe in PROBES} == set(ROUTES)
    for route, roles in (ROUTES | PAGES).items():
        method, path = route.split()
        for headers, code in (({}, "key_required"), (bearer("x"), "invalid_key")):
            refusal = client.request(method, path, headers=headers)
            if path.startswith("/v2"):
                assert (refusal.status_code, refusal.json()["code"]) == (401, code), route
            else:
                assert problem(refusal) == (401, code), route
        replies = {r: client.request(method, path, headers=bearer(k)) for r, k in issued.items()}
        assert {r for r, reply in replies.items() if reply.status_code not in (401, 403)} == roles
        assert all("default-src" in r.headers["content-security-policy"] for r in replies.values())
    for probe in PROBES:
        assert client.get(probe, headers={"host": "any.example"}).status_code == 200


def test_keys_take_effect_while_serving_and_the_last_one_revoked_opens_nothing(client, demur_keys):
    assert client.get("/v1/cases").status_code == 200
    key = demur_keys("create", "line [b]4", "--role", "predict")
    eventually(lambda: client.get("/v1/cases").status_code == 401)
    assert client.get("/v1/cases", headers=bearer(key)).status_code == 200
    assert "already a key" in demur_keys("create", "line [b]4", "--role", "admin")
    assert re.search(r"line \[b\]4 +predict", demur_keys("list"))
    with review_of(client).database.reading() as connection:
        assert key.removeprefix("demur_") not in str(keys.read_all(connection))
    demur_keys("revoke", "line [b]4")
    eventually(lambda: client.get("/v1/cases", headers=bearer(key)).status_code == 401)
    assert client.get("/v1/cases").status_code == 401
    assert "no key named" in demur_keys("revoke", "line [b]4")
    again = demur_keys("create", "line [b]4", "--role", "predict")
    assert client.get("/v1/cases", headers=bearer(again)).status_code == 200


def test_an_exposed_service_makes_one_admin_key_and_prints_it_once(make_client, capsys):
    # The test client binds no socket: the host is only what the app believes.
    first, second = make_client(host="0.0.0.0"), make_client(host="0.0.0.0", storage="off")
    (key,) = re.findall(r"Admin key: (\S+)", capsys.readouterr().err)
    for client in (first, second):
        assert client.get("/v1/models").status_code == 401
        assert client.get("/v1/models", headers=bearer(key)).status_code == 200
    assert make_client(storage="off").get("/v1/models").status_code == 401


@on_sqlite
def test_a_key_file_or_keys_off_takes_its_place(make_client, tmp_path, capsys):
    file = tmp_path / "key"
    file.write_text("k" * 32 + "\n")
    client = make_client(host="0.0.0.0", admin_key_file=file)
    assert client.get("/v1/stats").status_code == 401
    assert client.get("/v1/stats", headers=bearer("k" * 32)).status_code == 200
    assert make_client(host="0.0.0.0", keys="off").get("/v1/stats").status_code == 200
    assert "Admin key" not in capsys.readouterr().err
    with pytest.raises(OptionError, match="contradicts"):
        make_client(admin_key_file=file, keys="off")
    file.write_text("\n")
    for unusable in (file, tmp_path / "missing"):
        with pytest.raises(OptionError, match="DEMUR_ADMIN_KEY_FILE"):
            make_client(admin_key_file=unusable)


@on_sqlite
def test_a_proxy_or_another_server_does_not_expose_an_open_service(make_client):
    client = make_client(allowed_hosts="demur.example")
    for headers in ({"x-forwarded-for": "192.0.2.1"}, {"host": "demur.example"}):
        assert problem(client.get("/v1/cases", headers=headers)) == (401, "key_required")
    elsewhere = TestClient(client.app, base_url="http://192.0.2.1")
    assert elsewhere.get("/v1/cases", headers={"host": "localhost"}).status_code == 401


@on_sqlite
def test_only_known_host_names_are_answered(make_client):
    client = make_client(keys="off", allowed_hosts="Demur, *.lab.example")
    for host in ("localhost:8000", "[::1]:8000", "192.0.2.1", "DEMUR:80", "a.lab.example"):
        assert client.get("/v1/cases", headers={"host": host}).status_code == 200
    for host in ("other.example", "127.0.0.1.other.example", "xlab.example", "a@localhost", ""):
        assert problem(client.get("/v1/cases", headers={"host": host})) == (400, "unknown_host")


@on_sqlite
def test_another_site_cannot_post_through_a_browser(client):
    for headers in (
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"origin": "http://127.0.0.1:9"},
        {"origin": "null"},
    ):
        for path in ("/", "/v1/predict", "/v1/cases/claim", "/sign-in"):
            assert problem(client.post(path, headers=headers)) == (403, "cross_site")
    ok(client.post("/v1/predict", content=SURE, headers={"origin": "http://127.0.0.1"}))


def test_a_sign_in_works_on_any_replica_until_it_ends(issued, make_client, demur_keys, skip_ahead):
    client, replica = make_client(), make_client()
    asked = client.get("/review?group=a%20b", headers=BROWSER)
    assert asked.url.path == "/sign-in"
    assert "unknown or revoked" in client.post(asked.url, data={"key": "no"}, headers=BROWSER).text

    def sign_in(url="/sign-in"):
        reply = client.post(url, data={"key": issued["review"]}, follow_redirects=False)
        replica.cookies = {"demur_session": reply.cookies["demur_session"]}
        assert replica.post("/v1/cases/claim", headers=BROWSER).status_code == 200
        return reply.headers

    headers = sign_in(asked.url)
    assert headers["location"] == "/review?group=a%20b"
    assert {"HttpOnly", "SameSite=lax"} <= set(headers["set-cookie"].split("; "))
    assert problem(replica.post("/v1/cases/claim")) == (403, "cross_site")
    client.post("/sign-out", headers=BROWSER)
    assert replica.get("/v1/cases").status_code == 401
    assert sign_in("/sign-in?next=//other.example")["location"] == "/"
    skip_ahead(keys.SESSION_SECONDS + 1)
    assert replica.get("/v1/cases").status_code == 401
    sign_in()
    demur_keys("revoke", "review 1")
    eventually(lambda: replica.get("/v1/cases").status_code == 401)


def test_a_reviewer_is_their_key_and_sees_no_opinion(issued, make_client):
    admin, reviewer = make_client(audit_rate=1), make_client()
    admin.headers, reviewer.headers = bearer(issued["admin"]), bearer(issued["review"])
    own, others = send(admin, SURE), send(admin, SURE)
    ok(answer(admin, others, "green"))
    given = ok(answer(reviewer, own, "blue", "someone else"))
    assert given["verdict"]["reviewer"] == "review 1"
    listing = ok(reviewer.get("/v1/cases"))["items"]
    for case in (given, ok(reviewer.get(f"/v1/cases/{own}")), *listing):
        assert (case["assessment"], case["audit"]) == (None, None)
        assert case["state"] != "disputed"
    for state, case in (("open", others), ("closed", own)):
        (found,) = ok(reviewer.get(f"/v1/cases?state={state}"))["items"]
        assert (found["id"], found["state"]) == (case, state)
    assert problem(reviewer.get("/v1/cases?audit=true")) == (403, "forbidden")
    assert problem(reviewer.get("/v1/cases?changed_within=60")) == (403, "forbidden")
    assert problem(post(reviewer, f"{others}/undo")) == (403, "forbidden")
    assert ok(post(admin, f"{own}/undo"))["state"] == "open"


@on_sqlite
def test_a_report_shows_data_only_to_who_may_see_images_and_cases_to_none(
    issued, make_client, store
):
    figures = {"plot": "svg+xml", "test.png": "png", f"case {'0a' * 16}": "jpeg"}
    (store / "colours" / "report.html").write_text(
        "".join(
            f'<figure>\n<img src="data:image/{kind};base64,AA" alt="{name}"></figure>'
            for name, kind in figures.items()
        )
    )
    client, shown = make_client(), {}
    for role, key in issued.items():
        report = client.get("/v1/models/colours/report", headers=bearer(key)).text
        shown[role] = [name for name in figures if name in report]
    assert shown["predict"] == ["plot"]
    assert shown["review"] == shown["admin"] == ["plot", "test.png"]
