"""Tags, from each way in to the cases, figures, holds and exports."""

import base64
import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import demur
from demur.core.policy import Alternative, PartRule
from demur.core.tags import MOST_PARTS
from demur.models.error_targets import error_targets
from demur.models.promotion_checks import objections
from tests.support import data
from tests.support.elsewhere import scores_bundle
from tests.support.review import answer, eventually, ok, post, problem, send, send_many, stats
from tests.support.server import serving
from tests.support.toy import SURE, UNSURE, toy_bundle, toy_policy

HOLD = "/v1/models/colours/hold"
SCORE = "predictive_entropy"


def by_site(**thresholds):
    parts = {f"site:{site}": PartRule(thresholds={SCORE: own}) for site, own in thresholds.items()}
    return {"risk-2": toy_policy(tags=("site",), parts=parts)}


@pytest.fixture
def sites(store):
    """The lax site accepts even the grey picture."""
    return toy_bundle(store / "sites", policies=by_site(strict=0.4, lax=2))


def referral(client, image=SURE, **query):
    return ok(client.post("/v1/predict", content=image, params=query))["referral"]


def decision(referral):
    return referral["reasons"], referral["threshold"], referral["guarantee"] is not None


def found(client, **query):
    return {case["id"] for case in ok(client.get("/v1/cases", params=query))["items"]}


def test_each_part_is_decided_by_its_own_threshold_even_in_one_batch(sites, make_client):
    client = make_client(default_model="sites")
    expected = {
        ("site:strict",): (["uncertain"], 0.4, True),
        ("site:lax",): ([], 2, True),
        ("line:1", "site:lax"): ([], 2, True),
        ("site:new",): (["held", "uncertain"], 0.5, False),
        (): (["held", "uncertain"], 0.5, False),
    }
    asked = list(expected) * 6
    with ThreadPoolExecutor(len(asked)) as pool:
        replies = pool.map(lambda tags: referral(client, UNSURE, tag=tags), asked)
    assert list(map(decision, replies)) == [expected[tags] for tags in asked]
    policy = ok(client.get("/v1/models/sites"))["policies"]["risk-2"]
    assert policy["parts"][0] == {"tags": {"site": "strict"}, "threshold": 0.4}
    assert "site:strict; site:lax. Any other site is held" in policy["description"]


def test_images_that_lack_the_tag_are_held_but_the_model_is_not(sites, make_client):
    client = make_client(default_model="sites")
    send(client, SURE)
    (hold,) = eventually(lambda: stats(client)["holds"])
    assert (hold["tags"], hold["cause"]) == ({}, "new_tag")
    series = 'demur_tags_held{model="sites",tags="images without tags"} 1.0'
    eventually(lambda: series in client.get("/metrics").text)
    assert not ok(client.get("/v1/models/sites"))["held"]


def test_outside_a_service_a_part_that_is_not_certified_is_held(sites, tmp_path, capsys):
    model = demur.load(sites.folder)
    assert model.predict(UNSURE, tags={"site": "lax"}).referral.refer is False
    for tags in ({"site": "new"}, None):
        held = model.predict(SURE, tags=tags).referral
        assert (held.refer, held.reasons, held.guarantee) == (True, ("held",), None)
    (tmp_path / "a.png").write_bytes(UNSURE)
    options = ("--model", sites.folder, "--format", "jsonl", "--tag", "site:lax")
    assert data.demur("predict", tmp_path / "a.png", *options) is None
    assert decision(json.loads(capsys.readouterr().out)["referral"]) == ([], 2, True)


def test_every_route_takes_them(store, make_client):
    scores_bundle(store / "far")
    client, tags = make_client(default_model="colours", audit_rate=1), ["site:a", "line:1"]
    send(client, tag=tags)
    send_many(client, [UNSURE], tag=tags)
    classes = ok(client.get("/v1/models/far"))["classes"]
    scores = {"probabilities": dict.fromkeys(classes, 1 / len(classes))}
    ok(client.post("/v1/assess", json=scores, params={"model": "far", "tag": tags}))
    image = {"name": "image", "datatype": "BYTES", "shape": [1]}
    image["data"] = [base64.b64encode(UNSURE).decode()]
    for given in (tags, "\n".join(tags)):
        body = {"inputs": [image], "parameters": {"tag": given}}
        ok(client.post("/v2/models/colours/infer", json=body))
    page = client.post("/", files={"file": ("a.png", UNSURE)}, data={"tag": [*tags, ""]})
    assert page.status_code == 200
    cases = ok(client.get("/v1/cases"))["items"]
    assert [case["tags"] for case in cases] == [{"line": "1", "site": "a"}] * 6


def test_the_client_and_the_command_send_them(sites, tmp_path, capsys):
    (tmp_path / "a.png").write_bytes(UNSURE)
    with serving("--model-store", sites.folder) as server, demur.Client(server.url) as client:
        for site in ("strict", "new"):
            (reply,) = client.predict_many([UNSURE], references=["r"], tags={"site": site})
        assert client.case(reply.referral.case).tags == {"site": "new"}
        assert client.label("red", reference="r", tags={"site": "new"}).case == reply.referral.case
        options = ("--url", server.url, "--format", "jsonl", "--tag", "site:lax")
        assert data.demur("predict", tmp_path / "a.png", *options) is None
    assert json.loads(capsys.readouterr().out)["referral"]["threshold"] == 2


@pytest.mark.parametrize(
    ("tags", "code"),
    [
        (["north"], "invalid_tag"),
        (["site: "], "invalid_tag"),
        (["site:a\0"], "invalid_tag"),
        (["site:a", "site:b"], "invalid_tag"),
        ([f"{name}:x" for name in "abcde"], "too_many_tags"),
    ],
)
def test_bad_tags_are_refused(client, tags, code):
    assert problem(client.post("/v1/predict", content=SURE, params={"tag": tags})) == (422, code)
    assert problem(client.get("/v1/cases", params={"tag": tags})) == (422, code)


def test_a_retry_must_have_the_same_tags(client):
    def try_with(*tags):
        headers = {"Idempotency-Key": "k"}
        return client.post("/v1/predict", content=UNSURE, params={"tag": tags}, headers=headers)

    assert ok(try_with("a:1", "b:2")) == ok(try_with("b:2", "a:1"))
    assert problem(try_with("a:1")) == problem(try_with()) == (422, "idempotency_key_reused")


def test_the_number_of_parts_is_limited_and_certified_ones_keep_their_places(sites, make_client):
    client = make_client(default_model="sites")
    for number in range(MOST_PARTS - 2):
        send(client, SURE, tag=f"patient:{number}")
    refusal = client.post("/v1/predict", content=SURE, params={"tag": "patient:more"})
    assert problem(refusal) == (422, "too_many_tags")
    assert f"at most {MOST_PARTS}" in refusal.json()["detail"]
    for query in ({"tag": "site:lax"}, {"tag": "patient:0"}, {}, {"tag": "a:b", "queue": False}):
        referral(client, **query)


def test_a_tag_filters_cases_claims_pages_and_figures(make_client, database_url):
    client = make_client(database=database_url)
    parts = (["site:a"], ["site:a", "line:1"], ["site:A"], ["site:ab"], [])
    plain, on_line, *_ = [send(client, tag=tags) for tags in parts]
    assert found(client, tag="site:a") == {plain, on_line}
    assert found(client, tag=["site:a", "line:1"], state="open") == {on_line}
    figures = stats(client, tag="site:a")
    assert (figures["images"], figures["backlog"]["open"], len(figures["policies"])) == (2, 2, 2)
    claimed = ok(post(client, "claim", tag="line:1"))
    assert (claimed["case"]["id"], claimed["left"]) == (on_line, 1)
    assert '<option value="line:1">' in client.get("/review").text
    page = client.get("/review/cases?tag=line:1").text
    assert (on_line in page, plain in page) == (True, False)
    rows = csv.DictReader(io.StringIO(client.get("/review/verdicts.csv?tag=line:1").text))
    assert [row["tags"] for row in rows] == ["line:1, site:a"]


def test_a_hold_on_a_tag_reaches_every_image_with_it_and_no_other(make_client, database_url):
    client, tag = make_client(database=database_url), {"tag": "site:a"}
    for tags in (["site:a"], ["site:a", "line:1"], ["site:b"], []):
        send(client, SURE, tag=tags, reference=" ".join(tags))
    held = ok(client.post(HOLD, params=tag, json={"since": "2020-01-01T00:00:00Z"}))
    assert (held["tags"], held["answered_alone"]) == ({"site": "a"}, 2)
    rows = csv.DictReader(io.StringIO(client.get(f"{HOLD}/answers.csv", params=tag).text))
    assert [row["reference"] for row in rows] == ["site:a", "site:a line:1"]
    assert problem(client.get(HOLD)) == (404, "not_held")
    parts = (["site:a"], ["site:a", "line:2"], ["site:b"], [])
    assert [referral(client, tag=tags)["refer"] for tags in parts] == [True, True, False, False]
    assert stats(client, tag="site:b")["holds"] == []
    metrics = client.get("/metrics").text
    assert 'demur_tags_held{model="colours",tags="site:a"} 1.0' in metrics
    assert 'demur_tags_held{model="colours",tags="site:b"} 0.0' in metrics
    assert 'demur_drift_alarm{model="colours",policy="risk-2",tags="site:b"} 0.0' in metrics

    assert problem(client.delete(HOLD, params={"tag": "site:b"})) == (409, "not_held")
    narrower = {"tag": ["site:a", "line:1"]}
    assert problem(client.delete(HOLD, params=narrower)) == (409, "held_whole")
    ok(client.delete(HOLD, params=tag))
    assert not referral(client, **narrower)["refer"]


def test_commands_hold_resume_and_export_by_tag(store, make_client, tmp_path):
    database = f"sqlite:///{tmp_path / 'cases.sqlite3'}"
    client = make_client(database=database)
    for tags in (["site:a", "model:x1"], ["site:a"], ["site:b"]):
        ok(answer(client, send(client, tag=tags), "red"))
    options = ("--tag", "site:a", "--database", database)
    for command, is_held in (("hold", True), ("resume", False)):
        assert data.demur("models", command, "colours", *options, "--model-store", store) is None
        eventually(lambda is_held=is_held: referral(client, tag="site:a")["refer"] == is_held)
        assert not referral(client, tag="site:b")["refer"]
    assert data.demur("cases", "export", "--out", tmp_path / "out", *options) is None
    rows = csv.DictReader(io.StringIO((tmp_path / "out" / "labels.csv").read_text()))
    cells = [(row["site"], row["tag:model"], row["model"]) for row in rows]
    assert cells == [("a", "x1", "colours"), ("a", "", "colours")]


def test_a_challenger_answers_each_case_by_its_part(sites, make_client, tmp_path):
    client = make_client(default_model="sites", audit_rate=1, reload_seconds=0.02)
    swapped = toy_bundle(tmp_path / "swapped", policies=by_site(strict=2, lax=0.4))
    ok(client.post("/v1/models/sites/versions", json={"bundle": str(swapped.folder)}))
    send_many(client, [UNSURE] * 3, tag="site:strict")
    send(client, UNSURE, tag="site:lax")
    # Both versions would hold this one, which tells them no further apart.
    send(client, SURE, tag="site:new")

    def workload():
        counts = ok(client.get("/v1/models/sites/versions"))["comparison"]["workload"]
        return counts["cases"] == 5 and (counts["in_service"], counts["challenger"])

    assert eventually(workload) == (3, 1)


def test_no_other_target_is_offered_in_place_of_a_promise_by_tag(tmp_path):
    step = Alternative(max_error=0.05, threshold=1, referred=1, wrongly_accepted=1)
    pooled = {"pooled": toy_policy(alternatives=(step,))}
    assert error_targets(toy_bundle(tmp_path / "pooled", policies=pooled))
    assert error_targets(toy_bundle(tmp_path / "both", policies=by_site(a=1) | pooled)) == []
    assert not by_site(a=1)["risk-2"].moved_to(step).covers("site:a")


def test_promotion_objects_to_losing_a_certified_part(sites, tmp_path):
    fewer = toy_bundle(tmp_path / "fewer", policies=by_site(lax=1))
    pooled = toy_bundle(tmp_path / "pooled", policies={"risk-2": toy_policy()})
    assert objections(fewer, sites) == []
    assert objections(sites, fewer) == ["The policy 'risk-2' would start held for site:strict."]
    assert objections(sites, pooled) == [
        "The policy 'risk-2' would be certified by no tag, and not by site."
    ]
