import json
import random
import re
from collections import Counter

import pytest
from scipy.stats import binomtest
from sqlalchemy import select, update

from demur.core.assessment import Guarantee, Target
from demur.core.policy import Budget
from demur.monitor.ledger.counts import DAY, HOUR
from demur.monitor.ledger.tables import streams
from demur.review.tables import originals, receipts
from tests.support.audits import arrive
from tests.support.both_databases import on_sqlite
from tests.support.review import answer, eventually, ok, post, review_of, send, send_many, stats
from tests.support.toy import CLASSES, SURE, UNSURE, picture, toy_bundle, toy_policy


def test_running_counts_equal_a_recount_after_any_sequence_of_changes(make_client):
    client, chance = make_client(audit_rate=0.6), random.Random(3)
    review_of(client).writer.lottery.seed(3)
    images = chance.choices([SURE, picture("lime"), UNSURE], k=40)
    made = send_many(client, images, group="g")
    queued = [case for case in made if case]
    for _ in range(120):
        case, reviewer = chance.choice(queued), chance.choice("ab")
        if chance.random() < 0.3:
            assert post(client, f"{case}/undo", reviewer).status_code in (200, 409)
            ok(post(client, f"{case}/release", reviewer))
        else:
            label = chance.choice([*CLASSES, "none_of_these", "unusable"])
            reply = answer(client, case, label, reviewer)
            if not reply.is_success:
                assert reply.json()["code"] in ("second_opinion_given", "stale_revision")

    cases = ok(client.get("/v1/cases"))["items"]
    final = Counter(
        "red" if image == SURE else "green"
        for image, case in zip(images, made, strict=True)
        if case is None
    )
    found = Counter()
    for case in cases:
        predicted, verdict = case["assessment"]["prediction"]["label"], case["verdict"]
        if label := verdict["label"] if case["state"] == "closed" else case["audit"] and predicted:
            final[label] += 1
        if verdict and verdict["outcome"] != "unusable":
            found[case["audit"], predicted, verdict["label"] == predicted] += 1
    states = Counter(case["state"] for case in cases)
    assert min(states["open"], states["disputed"], states["closed"]) > 0

    report = stats(client)
    (policy,) = report["policies"]
    assert (report["images"], report["referred"]) == (40, images.count(UNSURE))
    assert report["backlog"]["open"] == states["open"]
    assert report["timeline"][-1]["backlog"] == states["open"] + states["disputed"]
    assert report["backlog"]["disputed"] == policy["audits"]["disputed"] == states["disputed"]
    assert ok(post(client, "claim", "c"))["left"] == states["open"] + states["disputed"]
    assert ok(client.get("/v1/groups/g"))["counts"] == final
    reported = Counter()
    for row in policy["agreement"]:
        for audit, share in ((True, row["audits"]), (False, row["referrals"])):
            reported[audit, row["label"], True] = share["count"]
            reported[audit, row["label"], False] = share["of"] - share["count"]
    assert +reported == found
    wrong, right = (sum(found[True, name, agreed] for name in CLASSES) for agreed in (False, True))
    error, interval = policy["audits"]["error"], binomtest(wrong, wrong + right).proportion_ci()
    assert (error["count"], error["of"]) == (wrong, wrong + right)
    assert (error["low"], error["high"]) == pytest.approx(interval)


@on_sqlite
def test_a_disputed_audit_counts_until_it_is_overturned(make_client):
    client = make_client(audit_rate=1)
    slip, mistake, dropped, unanswered = send_many(client, [SURE] * 4, group="g")
    for case in (slip, mistake, dropped):
        ok(answer(client, case, "green", "a"))
    ok(client.delete(f"/v1/cases/{unanswered}"))
    (policy,) = stats(client)["policies"]
    assert (policy["audits"]["error"]["of"], policy["promises"][0]["status"]) == (3, "broken")
    assert ok(client.get("/v1/groups/g"))["open_audits"] == policy["promises"][0]["open"] == 3
    assert "the queue is clear" not in client.get("/monitor").text
    ok(answer(client, slip, "red", "b"))
    ok(answer(client, mistake, "green", "b"))
    for case in (mistake, dropped):
        ok(client.delete(f"/v1/cases/{case}"))
    report = stats(client)
    audits = report["policies"][0]["audits"]
    assert (audits["error"]["count"], audits["error"]["of"], audits["overturned"]) == (2, 3, 1)
    assert (audits["open"], audits["disputed"], audits["deleted"]) == (0, 0, 1)
    assert report["backlog"] == {"open": 0, "disputed": 0, "oldest_seconds": None}


@on_sqlite
def test_each_policy_and_each_kind_of_target_has_its_own_figure(store, make_client):
    targets = (
        Target(kind="error", label="red", max=0.1),
        Target(kind="missed", label="blue", max=0.1),
    )
    strict = toy_policy(guarantee=Guarantee(confidence=0.95, targets=targets))
    toy_bundle(store / "other", policies={"strict": strict})
    client = make_client(audit_rate=1, default_model="other")
    sent = send_many(client, [SURE, SURE, picture("blue"), UNSURE, UNSURE])
    for case, label in zip(sent, ("red", "blue", "blue", "blue"), strict=False):
        ok(answer(client, case, label))
    ok(answer(client, sent[1], "blue", "b"))
    send(client, SURE, samples=10)
    send(client, SURE, model="colours")
    assert len(stats(client)["policies"]) == 3
    calibrated, overridden = stats(client, model="other")["policies"]
    observed = [
        (p["observed"]["count"], p["observed"]["of"], p["open"]) for p in calibrated["promises"]
    ]
    assert observed == [(1, 2, 0), (1, 3, 1)]
    assert (overridden["calibrated"], overridden["promises"], overridden["drift"]) == (
        False,
        [],
        None,
    )


def test_the_timeline_follows_volume_backlog_and_waiting(client, skip_ahead):
    first, second, _ = send_many(client, [UNSURE, UNSURE, SURE])
    skip_ahead(2 * HOUR)
    ok(answer(client, first, "red"))
    report = stats(client)
    shown = [(p["images"], p["referred"], p["backlog"], p["answered"]) for p in report["timeline"]]
    assert shown[-4:] == [(0, 0, 0, 0), (3, 2, 2, 0), (0, 0, 2, 0), (0, 0, 1, 1)]
    assert report["mean_wait_seconds"] == pytest.approx(2 * HOUR, abs=60)
    assert report["backlog"]["oldest_seconds"] == pytest.approx(2 * HOUR, abs=60)
    skip_ahead(10 * DAY)
    ok(answer(client, second, "red"))
    month, week = stats(client), stats(client, days=7)
    assert (month["step_seconds"], month["images"], week["images"]) == (DAY, 3, 0)
    assert [period["backlog"] for period in month["timeline"][-3:]] == [1, 1, 0]


@on_sqlite
def test_the_headline_follows_the_versions_in_use(make_client, tmp_path):
    def headline(client):
        stats(client)
        return re.search("<h2>(.*?)</h2>", client.get("/monitor").text)[1]

    client = make_client(audit_rate=1)
    assert "nothing wrong" in headline(client)
    audits = send_many(client, [SURE] * 3)
    send_many(client, [UNSURE] * 40)
    assert "changed since calibration" in headline(client)
    for case in audits:
        ok(answer(client, case, "blue"))
    eventually(lambda: "too many answers were wrong" in headline(client))
    ok(client.delete("/v1/models/colours/hold"))
    assert "nothing wrong" in headline(client)

    lenient = Guarantee(confidence=0.95, targets=(Target(kind="error", max=0.75),))
    policies = {"risk-2": toy_policy(guarantee=lenient)}
    recalibrated = toy_bundle(tmp_path / "new" / "colours", policies=policies).folder
    client = make_client(audit_rate=1, model_store=recalibrated)
    for case in send_many(client, [SURE] * 4):
        ok(answer(client, case, "red"))
    assert "confirm every promise" in headline(client)
    assert [policy["served"] for policy in stats(client)["policies"]] == [True, False]


def with_new_fields(value, name=""):
    """One more field in every object but those that map classes or scores to numbers."""
    if isinstance(value, list):
        return [with_new_fields(item) for item in value]
    if not isinstance(value, dict) or name in ("probabilities", "thresholds"):
        return value
    return {key: with_new_fields(item, key) for key, item in value.items()} | {"newer": {"a": 1}}


def test_what_a_newer_version_stored_can_be_read(store, make_client):
    budget = Budget(max_referred=0.3, confidence=0.95)
    toy_bundle(store / "other", policies={"both": toy_policy(budget=budget)})
    client = make_client(default_model="other")

    def retry():
        return ok(client.post("/v1/predict", content=UNSURE, headers={"Idempotency-Key": "a"}))

    first = retry()
    send_many(client, [UNSURE] * 40)
    before = stats(client)["policies"]
    assert before[0]["drift"]["alarms"]
    with review_of(client).database.writing() as connection:
        for column in (streams.c.description, streams.c.drift):
            newer = with_new_fields(connection.scalar(select(column)))
            connection.execute(update(streams).values({column: newer}))
        for column in (originals.c.assessment, receipts.c.assessments):
            newer = with_new_fields(json.loads(connection.scalar(select(column))))
            connection.execute(update(column.table).values({column: json.dumps(newer)}))
    assert stats(client)["policies"] == before
    assert retry() == first
    ok(answer(client, ok(post(client, "claim"))["case"]["id"], "red"))
    for route in ("/v1/cases", "/metrics", "/monitor"):
        assert client.get(route).status_code == 200
    send(client)
    assert stats(client)["policies"][0]["drift"]["images"] == 42


def test_the_page_names_an_unknown_model_and_takes_the_nearest_period(client):
    unknown = client.get("/monitor?model=nope", headers={"Accept": "text/html"})
    assert (unknown.status_code, "No model named" in unknown.text) == (404, True)
    assert "selected>Today" in client.get("/monitor?model=colours&days=0").text
    mistaken = client.get("/monitor?days=many", headers={"Accept": "text/html"})
    assert "<title>The address or the form has a mistake" in mistaken.text


@on_sqlite
def test_the_page_says_when_it_was_made_counts_in_words_and_draws_no_empty_plot(client):
    page = client.get("/monitor").text
    assert (page.count("No image came in this period"), page.count("<svg")) == (1, 0)
    assert re.search(r"As of \d+ \w+ \d+, \d\d:\d\d UTC", page)
    send(client)
    page = client.get("/monitor").text
    assert "1 image" in page
    assert "1 images" not in page


@on_sqlite
def test_the_drift_figure_is_that_of_the_latest_images(make_client):
    client = make_client(default_model="colours")
    arrive(client, [(SURE, None)] * 500 + [(UNSURE, None)] * 50)
    lately = stats(client)["policies"][0]["drift"]["lately_referred"]
    assert (lately["count"], lately["of"]) == (50, 200)
