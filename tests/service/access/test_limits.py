"""Two sites share a service, a model, and the names of a group and of an image."""

import base64
import re
import time
from dataclasses import dataclass

import pytest
from fastapi.routing import iter_route_contexts
from fastapi.testclient import TestClient

from demur.access import keys
from demur.cli import main
from demur.core.policy import PartRule
from demur.http.access import PROBES, SIGN_IN
from demur.http.limits import DECLARED
from tests.support.both_databases import on_sqlite
from tests.support.review import answer, claim, ok, post, problem, review_of, send, stats
from tests.support.toy import SURE, UNSURE, toy_bundle, toy_policy

NO_CASE = "0" * 32
CHANGING = re.compile(
    r'"(as_of|oldest_seconds)":[^,}]*|name="visit" value="\w+"|(As of|the oldest for) [^.<]*'
)
HOLD = "/v1/models/m/hold"


@dataclass
class Site:
    client: TestClient
    cases: list[str]
    accepted: str


@pytest.fixture
def connect(make_client, tmp_path):
    rule = PartRule(thresholds={"predictive_entropy": 0.5})
    policy = toy_policy(tags=("site",), parts={"site:north": rule, "site:south": rule})
    bundle = toy_bundle(tmp_path / "sites" / "m", policies={"p": policy})
    (bundle.folder / "report.html").write_text("south")
    service = make_client(model_store=bundle.folder.parent)

    def connect(name, role="admin", part=""):
        with review_of(service).database.writing() as connection:
            key = keys.create(connection, name, role, part)
        review_of(service).keyring.refresh()
        client = TestClient(
            service.app, "http://127.0.0.1", headers={"authorization": f"Bearer {key}"}
        )
        client.portal = service.portal
        return client

    return connect


def open_site(connect, name, count=3):
    client = connect(f"{name} manager", part=f"site:{name}")
    cases = [send(client, reference=f"{name} {n}", group=f"{name} lot") for n in range(count)]
    cases.append(send(client, reference="shared", group="shared", tag=f"line:{name}"))
    sure = client.post("/v1/predict", content=SURE, params={"reference": name, "group": "shared"})
    assert not ok(sure)["referral"]["refer"]
    ok(answer(client, cases[0], "none_of_these", note=name))
    settle(client)
    return Site(client, cases, sure.json()["id"])


def settle(client):
    review = review_of(client)
    review.writer.traffic.flush()
    review.guards.refresh({"m": client.app.state.service.models.get("m").bundle})


def every_route(app):
    for route in iter_route_contexts(app.routes):
        if route.path not in PROBES and not route.path.startswith((SIGN_IN, "/static")):
            for method in sorted(route.methods - {"HEAD"}):
                yield method, route


def address(route, case):
    name = "shared" if "/groups/" in route.path else "m"
    return route.path_format.format(id=case, name=name, version="v")


def read_everything(site):
    """All that the site can read, without what changes by itself."""
    asked = [
        address(route, site.cases[0])
        for method, route in every_route(site.client.app)
        if method == "GET"
    ]
    for name in ("shared", "south", "south 1", "south lot", "lot"):
        for path in ("/v1/cases", "/review", "/review/cases", "/review/verdicts.csv"):
            asked += [f"{path}?group={name}", f"{path}?reference={name}"]
        asked += [f"/v1/groups/{name}", f"/review/counts.csv?group={name}"]
    asked += ["/v1/cases?tag=line:south", "/v1/stats?tag=line:south", "/v1/cases?state=open"]
    seen = {}
    for path in asked:
        reply = site.client.get(path)
        text = CHANGING.sub("", reply.text)
        # The tasks come shuffled.
        seen[path] = reply.status_code, sorted(line.rstrip(",") for line in text.splitlines())
    return seen


def test_nothing_that_a_site_can_read_depends_on_another(connect, skip_ahead):
    # The monitor's timeline would move on at the full hour.
    skip_ahead(3_601 - time.time() % 3_600)
    north = open_site(connect, "north")
    ok(north.client.post(HOLD))
    settle(north.client)
    alone = read_everything(north)
    south = open_site(connect, "south", count=5)
    ok(south.client.post(HOLD, json={"note": "south"}))
    ok(south.client.post("/v1/labels", json={"id": south.accepted, "label": "blue"}))
    settle(south.client)
    for path, seen in read_everything(north).items():
        assert seen == alone[path], path
        assert seen[0] < 500, path
        assert "south" in path or "south" not in str(seen), path
    everyone = Site(connect("root"), north.cases, "")
    for path in ("/v1/cases", "/v1/stats", "/monitor", "/models", "/", "/v1/models"):
        assert "south" in everyone.client.get(path).text, path


@on_sqlite
def test_every_route_honours_the_limit_or_refuses(connect):
    north, south = open_site(connect, "north"), open_site(connect, "south")
    app = north.client.app
    app.get("/added-later")(lambda: "south")
    before = ok(south.client.get("/v1/cases"))
    for method, route in every_route(app):
        theirs, missing = (
            north.client.request(method, address(route, case), json={"label": "red"})
            for case in (south.cases[1], NO_CASE)
        )
        if route.endpoint not in DECLARED and route.path != "/openapi.json":
            assert problem(theirs) == (403, "beyond_limit"), route.path
        elif "{id}" in route.path:
            assert (theirs.status_code, theirs.text) == (404, missing.text), route.path
    assert ok(south.client.get("/v1/cases")) == before
    for path in ("/metrics", "/v1/models/m/report", "/v1/models/m/versions", "/added-later"):
        assert problem(north.client.get(path)) == (403, "beyond_limit")
    pressed = north.client.post("/models?model=m", data={"action": "retrain"})
    assert pressed.status_code == 403


@on_sqlite
def test_an_upload_gets_the_tags_of_its_key_and_no_other_sites(connect):
    north, root = connect("n", "predict", "site:north"), connect("root")
    file = {"file": ("a.png", UNSURE)}
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1]}
    tensor["data"] = [base64.b64encode(UNSURE).decode()]
    for tag, status in (("", 200), ("site:north", 200), ("site:south", 403)):
        replies = [
            north.post("/v1/predict", files=file, params={"tag": tag}),
            north.post("/v1/predict/batch", files=file, params={"tag": tag}),
            north.post("/v1/predict/study", files=file, params={"tag": tag}),
            north.post("/", files=file, data={"tag": tag}),
            north.post("/v2/models/m/infer", json={"inputs": [tensor], "parameters": {"tag": tag}}),
        ]
        assert [reply.status_code for reply in replies] == [status] * 5
    assert [case["tags"] for case in ok(root.get("/v1/cases"))["items"]] == [{"site": "north"}] * 10

    retry = {"content": UNSURE, "headers": {"idempotency-key": "1"}}
    first = ok(north.post("/v1/predict", **retry))
    assert ok(north.post("/v1/predict", **retry)) == first
    assert (
        ok(connect("s", "predict", "site:south").post("/v1/predict", **retry))["id"] != first["id"]
    )
    with review_of(root).database.writing() as connection:
        keys.revoke(connection, "n")
    heir = connect("n", "predict", "site:south").post("/v1/predict", **retry)
    assert problem(heir) == (422, "idempotency_key_reused")


def test_a_site_reviews_labels_and_holds_its_own_images_alone(connect):
    south, north = open_site(connect, "south", count=5), open_site(connect, "north")
    reviewer, manager = connect("ana", "review", "site:north"), north.client
    assert problem(post(reviewer, "claim", case=south.cases[1])) == (404, "unknown_case")
    assert problem(post(reviewer, "claim", tag="site:south")) == (403, "beyond_limit")
    assert claim(reviewer, group="south lot") is None
    for order in ("oldest", "doubtful", "teaching"):
        taken = [claim(reviewer, order=order) for _ in range(4)]
        assert (sorted(taken[:3]), taken[3]) == (north.cases[1:], None)
        assert order != "oldest" or taken[:3] == north.cases[1:]
        for case in taken[:3]:
            ok(post(reviewer, f"{case}/release"))
    assert ok(post(reviewer, "claim", look=True))["left"] == 3
    assert ok(post(reviewer, "claim", look=True, group="shared"))["left"] == 1
    assert ok(post(reviewer, "claim", look=True, tag="line:north"))["left"] == 1
    figures = stats(reviewer)
    assert (figures["images"], figures["backlog"]["open"]) == (5, 3)
    assert ok(reviewer.get("/v1/groups/shared"))["images"] == 2
    tasks = ok(reviewer.get("/v1/models/m/label-studio/tasks.json"))
    assert sorted(task["data"]["case"] for task in tasks) == north.cases[1:]

    rows = [f"{south.cases[1]},", f"{south.accepted},", ",south 1", ",shared", f"{north.accepted},"]
    table = "id,reference,label\n" + "".join(f"{row},red\n" for row in rows)
    fates = ok(reviewer.post("/v1/labels/file", files={"file": table.encode()}))["rows"]
    assert [row["fate"] for row in fates] == ["refused"] * 3 + ["recorded"] * 2
    theirs = reviewer.post("/v1/labels", json={"id": south.accepted, "label": "red"})
    assert problem(theirs) == (404, "unknown_image")
    assert stats(south.client)["backlog"]["open"] == 5

    assert manager.post("/models?model=m", data={"action": "hold"}).status_code == 200
    assert send(manager, SURE)
    assert not send(south.client, SURE)
    assert problem(south.client.delete(HOLD)) == (409, "not_held")
    ok(manager.delete(HOLD))
    ok(connect("root").post(HOLD, json={"since": "2020-01-01T00:00:00Z"}))
    assert ok(manager.get(HOLD))["answered_alone"] == 1
    assert "south" not in manager.get(f"{HOLD}/answers.csv").text
    assert problem(manager.delete(HOLD)) == (409, "held_whole")


@on_sqlite
def test_the_command_makes_a_limited_key_and_refuses_an_empty_tag(database_url, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["keys", *arguments, "--database", database_url])
        return exit.value.code or capsys.readouterr().out

    assert "NAME:VALUE" in run("create", "a", "--role", "review", "--tag", "")
    assert "NAME:VALUE" in run("create", "a", "--role", "review", "--tag", "north")
    run("create", "a", "--role", "review", "--tag", "site:north", "--tag", "line:4")
    assert "line:4, site:north" in run("list")
