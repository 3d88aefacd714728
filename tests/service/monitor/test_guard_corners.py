"""The guard under long queues, deleted cases, groups, and changes of tag or policy."""

import asyncio

from demur.core.assessment import Guarantee, Target
from demur.core.policy import Alternative, PartRule
from demur.monitor.guard import course
from demur.review import erasure
from demur.review.intake import Submission
from tests.support.audits import guarded_replies, settle
from tests.support.both_databases import on_sqlite
from tests.support.guarded import calibration, guard, send, send_until_held
from tests.support.review import ok, review_of
from tests.support.toy import SURE, WEIGHTS, toy_bundle, toy_policy

HOLD = "/v1/models/m/hold"
RIGHT, WRONG = {SURE: "red"}, {SURE: "blue"}


def cases_of(referrals):
    return [each.case for each in referrals if each.case]


def answer(client, ids, label="red"):
    settle(client, dict.fromkeys(ids, label))
    send(client, [])


def delete(client, ids):
    review = review_of(client)
    with review.database.writing() as connection:
        for case in ids:
            erasure.erase_case(connection, review.outbox, case, "a")


def send_group(client, name, size):
    writer, bundle = review_of(client).writer, client.app.state.service.models.get("m").bundle
    images = [
        writer.prepare(bundle, reply, lambda: b"x", None, None, name)
        for reply in guarded_replies(client, [SURE] * size, store=False)
    ]
    return cases_of(reply.referral for reply in asyncio.run(writer.submit(Submission(images))))


def referral(client, **query):
    return ok(client.post("/v1/predict", content=SURE, params=query))["referral"]


def promising(most_wrong, **fields):
    guarantee = Guarantee(confidence=0.95, targets=(Target(kind="error", max=most_wrong),))
    return toy_policy(0.9, guarantee=guarantee, **fields)


@on_sqlite
def test_a_queue_that_is_longer_than_a_trial_does_not_stop_it(serve, monkeypatch):
    monkeypatch.setattr(course, "TRIAL_CHECKS", 120)
    client = serve()
    send_until_held(client, WRONG)
    queue = cases_of(send(client, [SURE] * 200))
    for first in range(0, 60, 10):
        answer(client, queue[first : first + 10])
    assert guard(client)[0] != "held"


@on_sqlite
def test_nor_does_a_whole_trial_of_deleted_cases(serve, monkeypatch):
    monkeypatch.setattr(course, "TRIAL_CHECKS", 70)
    client = serve()
    send_until_held(client, WRONG)
    delete(client, cases_of(send(client, [SURE] * 70)))
    send(client, [])
    assert guard(client)[0] == "held"
    send(client, [SURE] * 60, RIGHT)
    assert guard(client)[0] != "held"


@on_sqlite
def test_errors_behind_a_long_queue_hold_it(serve, monkeypatch):
    monkeypatch.setattr(course, "WATCHED_CHECKS", 20)
    client = serve()
    queue = cases_of(send(client, [SURE] * 300))
    assert len(queue) > 30
    answer(client, queue[:10], "blue")
    assert "checked answers were wrong" in ok(client.get(HOLD))["note"]


@on_sqlite
def test_a_long_queue_does_not_bring_back_a_hold_for_unanswered_audits(serve, monkeypatch):
    monkeypatch.setattr(course, "WATCHED_CHECKS", 60)
    monkeypatch.setattr(course, "UNANSWERED_IMAGES", 50)
    client = serve(evidence=toy_policy().evidence)
    queue = cases_of(each for _ in range(4) for each in send(client, [SURE] * 100))
    assert ok(client.get(HOLD))["cause"] == "unanswered"
    answer(client, queue[:60])
    for _ in range(3):
        assert guard(client)[0] == "checking"
        send(client, [])


@on_sqlite
def test_no_other_policy_target_or_version_ends_that_hold(tmp_path, store, serve, monkeypatch):
    monkeypatch.setattr(course, "UNANSWERED_IMAGES", 50)
    looser = Alternative(max_error=0.3, threshold=0.95, referred=100, wrongly_accepted=9)
    policies = {"p": promising(0.2, alternatives=(looser,)), "q": promising(0.1)}
    toy_bundle(store / "m", policies=policies)
    client = serve()
    for _ in range(3):
        send(client, [SURE] * 100)
    assert referral(client, policy="q", queue=False)["reasons"] == ["held"]
    ok(client.post("/v1/models/m/error-target", json={"max_error": 0.3}))
    assert guard(client)[0] == "held"
    other = toy_bundle(tmp_path / "other", weights=2 * WEIGHTS, policies=policies)
    ok(client.post("/v1/models/m/versions", json={"bundle": str(other.folder)}))
    ok(client.post("/v1/models/m/promote", json={"force": True}))
    send(client, [])
    assert (guard(client)[0], ok(client.get(HOLD))["cause"]) == ("held", "unanswered")
    send(client, [SURE] * 20, RIGHT)
    assert (guard(client)[0], client.get(HOLD).status_code) == ("checking", 404)


@on_sqlite
def test_one_policy_earns_nothing_for_another(store, serve):
    policies = {"p": promising(0.2, evidence=calibration()), "strict": promising(0.01)}
    toy_bundle(store / "m", policies=policies)
    client = serve()
    send_until_held(client, WRONG)
    send(client, [SURE] * 60, RIGHT)
    assert referral(client, queue=False)["guarantee"]
    assert referral(client, policy="strict", queue=False)["reasons"] == ["held"]
    ok(client.delete(HOLD))
    assert referral(client, policy="strict", queue=False)["guarantee"]


@on_sqlite
def test_adding_a_tag_ends_no_hold(serve):
    client = serve()
    send(client, [SURE], part="site:a")
    send_until_held(client, WRONG)
    assert [guard(client, f"site:{site}")[0] for site in "ab"] == ["checking", "held"]
    send(client, [SURE], part="site:b")
    assert ok(client.get(HOLD, params={"tag": "site:b"}))["cause"] == "errors"
    send(client, [SURE] * 60, RIGHT, "site:b")
    assert (guard(client, "site:b")[0], guard(client)[0]) == ("checking", "held")


@on_sqlite
def test_a_tag_with_a_certificate_of_its_own_inherits_no_doubt(serve):
    rule = PartRule(thresholds={"predictive_entropy": 0.9}, evidence=calibration())
    client = serve(tags=("site",), parts={"site:a": rule, "site:b": rule})
    send_until_held(client, WRONG, "line:1\nsite:a")
    send_until_held(client, WRONG, "site:a")
    states = [guard(client, f"line:2\nsite:{site}")[0] for site in "ab"]
    assert states == ["held", "checking"]


def test_a_trial_by_group_counts_groups_whatever_is_deleted(serve, monkeypatch):
    monkeypatch.setattr(course, "TRIAL_CHECKS", 70)
    client = serve(evidence=calibration().model_copy(update={"unit": "group"}))
    send_until_held(client, WRONG)
    answer(client, send_group(client, "large", 70))
    assert guard(client)[0] == "held"
    send(client, [SURE] * 60, RIGHT)
    assert guard(client)[0] != "held"

    send_until_held(client, WRONG)
    alike = send_group(client, "deleted", 60)
    answer(client, alike)
    delete(client, alike)
    send(client, [SURE])
    assert guard(client)[0] == "held"
