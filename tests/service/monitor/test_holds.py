"""A held model answers nothing alone, and a broken limit on error holds it."""

import base64
import csv
import io
import random
from datetime import datetime

from demur.core.policy import Alternative, Budget
from demur.monitor.guard.onset import last_good_moment
from tests.support.audits import arrive
from tests.support.both_databases import on_sqlite
from tests.support.data import demur
from tests.support.elsewhere import SURE_SCORES, scores_bundle
from tests.support.review import answer, claim, eventually, ok, problem, send, send_many, stats
from tests.support.server import metric
from tests.support.toy import SURE, UNSURE, WEIGHTS, toy_bundle, toy_policy

MODEL = "/v1/models/colours"
HOLD = f"{MODEL}/hold"


def referral(client, image=SURE, **query):
    return ok(client.post("/v1/predict", content=image, params=query))["referral"]


def is_held(found):
    held = (found["refer"], found["reasons"][:1], found["guarantee"], found["guard"]["state"])
    return held == (True, ["held"], None, "held")


def break_promise(client):
    """One reviewer's word is enough."""
    for case in send_many(client, [SURE] * 5):
        ok(answer(client, case, "blue"))
    return eventually(lambda: client.get(HOLD).json().get("cause") == "errors")


@on_sqlite
def test_every_route_refers_every_image_until_it_is_resumed(store, make_client):
    scores_bundle(store / "elsewhere")
    client = make_client(default_model="colours")
    assert problem(client.delete(HOLD)) == (409, "not_held")
    for model in ("colours", "elsewhere"):
        ok(client.post(f"/v1/models/{model}/hold", json={"note": "<b>New lamp</b>"}))

    for query in ({}, {"queue": False}, {"policy": "mean"}, {"samples": 5}):
        assert is_held(referral(client, **query))
    assert referral(client, UNSURE)["reasons"] == ["held", "uncertain"]
    (item,) = ok(client.post("/v1/predict/batch", files=[("file", ("a", SURE))]))["results"]
    assert is_held(item["result"]["referral"])
    scores = client.post("/v1/assess?model=elsewhere", json={"probabilities": SURE_SCORES})
    assert is_held(ok(scores)["referral"])
    image = {"name": "image", "datatype": "BYTES", "shape": [1]}
    tensors = {"inputs": [image | {"data": [base64.b64encode(SURE).decode()]}]}
    outputs = ok(client.post("/v2/models/colours/infer", json=tensors))["outputs"]
    assert [each["data"] for each in outputs if each["name"] == "refer"] == [[True]]
    assert "on hold" in client.post("/?cards_only=true", files={"file": ("a", SURE)}).text
    assert stats(client)["backlog"]["open"] == 8

    for page in ("/", "/review", "/review/cases", "/learning", "/monitor", "/models"):
        text = client.get(page).text
        assert "colours is on hold" in text
        assert "&lt;b&gt;New lamp" in text
    assert ok(client.get(MODEL))["held"] is True
    assert metric(client.get("/metrics"), "model_held", model="colours") == 1

    ok(client.delete(HOLD))
    found = referral(client)
    assert (found["refer"], found["guard"]["state"]) == (False, "normal")
    assert found["guarantee"]["targets"][0]["max"] == 0.02
    assert "colours is on hold" not in client.get("/").text


def test_a_broken_promise_holds_it_and_is_tested_afresh_once_resumed(make_client, caplog):
    client = make_client(audit_rate=1)
    late_verdict = send(client, SURE)
    break_promise(client)
    assert is_held(referral(client))
    assert "Model colours is held" in caplog.text
    assert is_held(referral(make_client()))

    ok(client.delete(HOLD))
    ok(answer(client, late_verdict, "blue"))
    restarted = make_client(audit_rate=1)
    assert not referral(restarted)["refer"]
    statuses = [(p["served"], p["promises"][0]["status"]) for p in stats(restarted)["policies"]]
    assert statuses == [(True, "undecided"), (False, "broken")]
    break_promise(restarted)


@on_sqlite
def test_labels_alone_break_a_promise_and_are_final(make_client):
    client = make_client(audit_rate=1)
    cases = send_many(client, [SURE] * 5)
    for case in cases:
        ok(client.post("/v1/labels", json={"id": case, "label": "blue"}))
    eventually(lambda: client.get(HOLD).is_success)
    assert stats(client)["backlog"] == {"open": 0, "disputed": 0, "oldest_seconds": None}
    assert problem(answer(client, cases[0], "red", "b")) == (409, "label_is_final")


@on_sqlite
def test_a_broken_budget_does_not(store, make_client):
    budget = Budget(max_referred=0.1, confidence=0.95)
    toy_bundle(store / "m", policies={"p": toy_policy(budget=budget)})
    client = make_client(default_model="m")
    arrive(client, [(UNSURE, None)] * 30)
    assert [each["status"] for each in stats(client)["policies"][0]["promises"]][1] == "broken"
    assert not referral(make_client(default_model="m"))["refer"]


@on_sqlite
def test_no_change_of_target_or_version_ends_it(tmp_path, make_client):
    looser = Alternative(max_error=0.03, threshold=0.6, referred=100, wrongly_accepted=9)
    policies = {"risk-2": toy_policy(alternatives=(looser,))}
    first = toy_bundle(tmp_path / "own" / "colours", policies=policies)
    other = toy_bundle(tmp_path / "other", weights=2 * WEIGHTS)
    client = make_client(model_store=first.folder.parent, audit_rate=1)
    break_promise(client)
    ok(client.post(f"{MODEL}/versions", json={"bundle": str(other.folder)}))
    changes = [("error-target", {"max_error": 0.03}), ("rollback", {}), ("promote", {})]
    for change, body in changes:
        ok(client.post(f"{MODEL}/{change}", json=body))
        assert is_held(referral(client))

    # Resuming the other network says nothing for the one that broke its promise.
    ok(client.delete(HOLD))
    assert not referral(client)["refer"]
    ok(client.post(f"{MODEL}/rollback"))
    assert is_held(referral(client))
    eventually(lambda: client.get(HOLD).is_success)


def test_it_lists_what_went_out_alone_and_sends_kept_images_to_review(make_client, skip_ahead):
    client = make_client(keep_image_hours=3, default_model="colours")
    send(client, SURE, reference="before")
    skip_ahead(3_600)
    since = datetime.fromisoformat(stats(client)["as_of"])
    forgetful = make_client()
    send(forgetful, SURE, reference="=not kept")
    stats(forgetful)
    send(client, SURE, reference="kept", group="lot")
    send(client, UNSURE, reference="referred")

    held = ok(client.post(HOLD, json={"since": since.isoformat()}))
    assert (held["answered_alone"], held["cause"]) == (2, "request")
    eventually(lambda: ok(client.get(HOLD))["in_review"] == 1)
    case = claim(client, order="doubtful", group="lot")
    assert client.get(f"/v1/cases/{case}/image").content == SURE
    ok(answer(client, case, "blue"))
    rows = list(csv.DictReader(io.StringIO(client.get(f"{HOLD}/answers.csv").text)))
    assert [(row["reference"], row["answer"], row["case"], row["truth"]) for row in rows] == [
        ("'=not kept", "red", "", ""),
        ("kept", "red", case, "blue"),
    ]
    # It was not drawn by lot, so it is no audit.
    (policy,) = stats(client)["policies"]
    assert (policy["audits"]["error"]["of"], policy["late_labels"]["error"]["count"]) == (0, 1)


@on_sqlite
def test_the_commands_and_the_button_need_no_data_and_no_storage(
    store, make_client, database_url, monkeypatch
):
    client = make_client(storage="off")
    monkeypatch.setenv("DEMUR_STORAGE", "off")
    options = ("--model-store", store, "--database", database_url)
    assert "no model 'colors'" in demur("models", "hold", "colors", *options)
    assert demur("models", "hold", "colours", "--note", "Dust", *options) is None
    eventually(lambda: is_held(referral(client)))
    assert "asked for it: Dust" in client.get("/models").text
    assert demur("models", "resume", "colours", *options) is None
    eventually(lambda: not referral(client)["refer"])
    assert "is not held" in demur("models", "resume", "colours", *options)
    for action, refers in (("hold", True), ("resume", False)):
        assert client.post("/models?model=colours", data={"action": action}).is_success
        assert referral(client)["refer"] == refers


def test_the_trouble_is_rarely_dated_later_than_it_began():
    """The error goes from 1% to 15% at audit 500, and 60 audits follow."""
    chance, found = random.Random(0), []
    for _ in range(300):
        audits = [(at, chance.random() < (0.01 if at < 500 else 0.15)) for at in range(560)]
        found.append(last_good_moment(audits, 0.02) or 0)
    assert sum(moment > 500 for moment in found) <= 15
    assert sorted(found)[150] > 400
