"""The guard in a running service: it audits more, holds, and resumes by itself."""

import pytest
from sqlalchemy import delete

from demur.core.assessment import Target
from demur.core.policy import PartRule
from demur.monitor.guard.state import guards, read_states
from demur.monitor.ledger.fair_sample import even_sample, kept_apart_sample
from tests.support.audits import guarded_replies, settle
from tests.support.guarded import LESS_SURE, calibration, guard, send, send_until_held
from tests.support.review import ok, review_of, stats
from tests.support.toy import SURE, UNSURE, toy_policy

HOLD = "/v1/models/m/hold"
on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@on_sqlite
def test_it_audits_more_holds_early_and_earns_its_way_back(serve):
    client, right = serve(), {SURE: "red", LESS_SURE: "red"}
    assert guard(client) == ("checking", 0.16)
    send(client, [SURE] * 800, right)
    assert guard(client) == ("normal", 0.02)

    worse = right | {LESS_SURE: "blue"}
    rates = send_until_held(client, worse)
    assert (rates[0], max(rates) > 0.3) == (0.02, True)
    (policy,) = stats(client)["policies"]
    assert policy["promises"][0]["status"] != "broken"
    assert policy["guard"]["verdicts_needed"] > 0
    assert ok(client.get(HOLD))["cause"] == "errors"

    assert all(each.refer and not each.guarantee for each in send(client, [*worse] * 40, worse))
    assert client.get(HOLD).status_code == 404
    sure, less_sure = (each.referral for each in guarded_replies(serve(), [*worse], store=False))
    assert (sure.refer, sure.guard.state, bool(sure.guarantee)) == (False, "checking", True)
    assert (less_sure.reasons, less_sure.guarantee) == (("held",), None)
    assert sure.value <= less_sure.threshold < less_sure.value < 0.9

    for _ in range(100):
        last = send(client, [*right] * 20, right)[-1]
        if not last.refer:
            break
    assert (last.refer, last.threshold) == (False, 0.9)
    bound = stats(client)["policies"][0]["guard"]["bound"]
    assert 0 < bound["beyond_promise"] < bound["most_wrong"] < bound["answers"]


@on_sqlite
@pytest.mark.parametrize("kind", ["error", "missed", "false_negative"])
def test_a_limit_on_one_class_holds_it_too(serve, kind):
    client = serve(Target(kind=kind, label="red" if kind == "error" else "blue", max=0.1))
    send_until_held(client, {SURE: "blue"})
    assert ok(client.get(HOLD))["cause"] == "errors"


@on_sqlite
def test_errors_that_no_limit_is_about_do_not(serve):
    client = serve(Target(kind="missed", label="blue", max=0.1))
    send(client, [SURE] * 200, {SURE: "green"})
    assert guard(client)[0] != "held"


@on_sqlite
def test_changed_images_hold_it_while_nobody_answers(serve):
    client = serve(evidence=toy_policy().evidence)
    referrals = [each for _ in range(14) for each in send(client, [SURE] * 100)]
    assert ok(client.get(HOLD))["cause"] == "unanswered"
    assert 900 < sum(not each.refer for each in referrals) < 1_400
    settle(client, dict.fromkeys([each.case for each in referrals if each.case][:80], "red"))
    send(client, [])
    assert guard(client)[0] == "checking"


@on_sqlite
def test_a_request_is_ended_only_by_a_person(serve):
    client = serve()
    ok(client.post(HOLD))
    send(client, [SURE] * 10, {SURE: "blue"})
    send(client, [SURE] * 60, {SURE: "red"})
    assert not review_of(client).guards._states["m", ""].own_hold
    assert (guard(client)[0], ok(client.get(HOLD))["cause"]) == ("held", "request")


def test_its_state_is_rebuilt_from_the_ledger(serve):
    client = serve()
    send_until_held(client, {SURE: "blue"})
    database = review_of(client).database
    # Its own refreshes would rebuild the rows too soon.
    with review_of(client).guards._refreshing:
        with database.writing() as connection:
            before = read_states(connection)
            connection.execute(delete(guards))
        assert guard(serve())[0] == "held"
        with database.reading() as connection:
            assert read_states(connection)["m", ""].own_hold == before["m", ""].own_hold


@on_sqlite
def test_further_audits_are_in_no_count_or_sample(serve):
    client, truths = serve(audit_rate=0.05), {SURE: "red", UNSURE: "red"}
    referrals = send(client, [SURE, UNSURE] * 300, truths)
    audits = sum(bool(each.case) and not each.refer for each in referrals)
    counted = stats(client)["policies"][0]["audits"]["error"]["of"]
    assert (audits, counted) == (pytest.approx(48, abs=15), pytest.approx(15, abs=9))
    with review_of(client).database.reading() as connection:
        for sample in (even_sample(connection, "m", 0), kept_apart_sample(connection, "m", 0)):
            assert sample.chance == 0.05
            assert max(drawn.lottery for drawn in sample.inside) < 0.05


@on_sqlite
def test_each_part_has_its_own_guard_and_a_new_one_starts_held(serve, skip_ahead):
    rule = PartRule(thresholds={"predictive_entropy": 0.9}, evidence=calibration())
    client = serve(tags=("site",), parts={"site:a": rule, "site:b": rule})
    send_until_held(client, {SURE: "blue"}, "site:a")
    send(client, [SURE], part="site:c")
    assert [guard(client, f"site:{site}")[0] for site in "abc"] == ["held", "checking", "held"]
    holds = [(hold["tags"], hold["cause"]) for hold in stats(client)["holds"]]
    assert holds == [({"site": "a"}, "errors"), ({"site": "c"}, "new_tag")]

    ok(client.delete(HOLD))
    assert [guard(client, f"site:{site}")[0] for site in "ac"] == ["checking", "held"]
    assert "on hold for site:c" in client.get("/").text
    skip_ahead(2 * 86_400)
    assert "on hold" not in client.get("/").text
    send(client, [SURE] * 60, {SURE: "red"}, "site:c")
    assert guard(client, "site:c")[0] != "held"


@on_sqlite
def test_an_answer_that_is_not_stored_says_that_nothing_watches_it(make_client):
    for client, query in ((make_client(storage="off"), {}), (make_client(), {"queue": False})):
        reply = ok(client.post("/v1/predict", content=SURE, params=query))
        assert reply["referral"]["guard"] == {"state": "unwatched", "audit_rate": 0}


@on_sqlite
def test_parts_take_turns_when_steering_them_all_would_take_long(serve, monkeypatch):
    monkeypatch.setattr("demur.monitor.guard.guards.STEERING_SECONDS", 0)
    client, parts = serve(audit_rate=1), ["site:a", "site:b", "site:c"]
    send(client, [SURE] * 10, {SURE: "blue"}, parts[2])
    for _ in range(4):
        for busy in parts[:2]:
            send(client, [SURE], {SURE: "red"}, busy)
    assert guard(client, parts[2])[0] == "held"
