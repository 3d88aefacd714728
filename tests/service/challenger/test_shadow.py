import time

import numpy as np
import pytest
from sqlalchemy import func, select

from demur.images import encode_mask
from demur.review.tables import shadow_answers
from tests.support.elsewhere import scores_bundle
from tests.support.review import answer, eventually, ok, post, problem, review_of, send, send_many
from tests.support.tasks import (
    SURE_MASK,
    UNSURE_MASK,
    UNSURE_NUMBER,
    mask_bundle,
    number_bundle,
    square_mask,
)
from tests.support.toy import SURE, UNSURE, WEIGHTS, toy_bundle, toy_policy

MODEL = "/v1/models/colours"
LIVE = {"audit_rate": 1, "reload_seconds": 0.02}


def add(client, bundle, model=MODEL):
    return ok(client.post(f"{model}/versions", json={"bundle": str(bundle.folder)}))


def compared(client, cases, model=MODEL):
    def look():
        found = ok(client.get(f"{model}/versions"))["comparison"]
        return found["workload"]["cases"] == cases and found

    return eventually(look)


def assert_errors(client, expected, model=MODEL):
    """A challenger's answers are judged in the background."""
    eventually(lambda: ok(client.get(f"{model}/versions"))["comparison"]["error"] == expected)


def counts(finding, cases, in_service, challenger, waiting=0):
    return locals()


@pytest.fixture
def reckless(tmp_path):
    """It accepts everything, and calls red things green."""
    policies = {"risk-2": toy_policy(2.0)}
    return toy_bundle(tmp_path / "reckless", weights=WEIGHTS[:, [1, 0, 2]], policies=policies)


def test_a_challenger_is_compared_promoted_and_rolled_back(make_client, database_url, reckless):
    client = make_client(database=database_url, **LIVE)
    before = ok(client.post("/v1/predict", content=SURE))
    add(client, reckless)
    during = ok(client.post("/v1/predict", content=SURE))
    assert (during["model"], during["probabilities"]) == (before["model"], before["probabilities"])
    audits = [during["referral"]["case"], *send_many(client, [SURE] * 11)]
    referrals = send_many(client, [UNSURE] * 12)
    send(client, samples=7)

    found = compared(client, 24)
    assert found["workload"] == counts("better", 24, 12, 0)
    assert found["error"] == counts("not settled", 0, 0, 0, waiting=24)
    for case in audits:
        ok(answer(client, case, "red"))
    ok(answer(client, referrals[0], "none_of_these"))
    ok(answer(client, referrals[1], "unusable"))
    ok(client.delete(f"/v1/cases/{referrals[2]}"))
    assert_errors(client, counts("worse", 13, 0, 13, waiting=10))

    promoted = ok(client.post(f"{MODEL}/promote"))
    assert (promoted["comparison"], promoted["rollback_to"]) == (None, 1)
    assert ok(client.post("/v1/predict", content=SURE))["model"]["version"] == reckless.version
    assert ok(answer(client, referrals[3], "blue"))["state"] == "closed"
    stale = client.post(f"{MODEL}/rollback", json={"revision": promoted["revision"] - 1})
    assert problem(stale) == (409, "changed_meanwhile")
    history = ok(client.post(f"{MODEL}/rollback"))["history"]
    assert ok(client.post("/v1/predict", content=SURE))["model"] == before["model"]
    assert [change["action"] for change in history] == ["keep", "add", "promote", "rollback"]


def test_a_second_opinion_favours_neither_version(make_client, reckless):
    client = make_client(**LIVE)
    add(client, reckless)
    case = send(client, SURE)
    ok(answer(client, case, "blue"))
    assert_errors(client, counts("not settled", 1, 1, 1))
    ok(answer(client, case, "red", "b"))
    assert_errors(client, counts("not settled", 1, 1, 1))


def test_masks_are_compared_by_their_dice(make_client, store, tmp_path):
    mask_bundle(store / "cells")
    client, model = make_client(default_model="cells", **LIVE), "/v1/models/cells"
    accepting = {"risk-10": toy_policy(score="expected_loss", thresholds={"expected_loss": 1})}
    add(client, mask_bundle(tmp_path / "accepting", accepting), model)
    _, right, wrong = send_many(client, [SURE_MASK, UNSURE_MASK, UNSURE_MASK])
    assert compared(client, 3, model)["workload"] == counts("not settled", 3, 2, 0)
    # Both gave the first image the same mask, so its verdict is not waited for.
    assert_errors(client, counts("not settled", 0, 0, 0, waiting=2), model)
    ok(post(client, f"{right}/verdict", mask=encode_mask(np.roll(square_mask(), 1, axis=0))))
    ok(post(client, f"{wrong}/verdict", mask=encode_mask(np.roll(square_mask(), 6, axis=0))))
    assert_errors(client, counts("not settled", 2, 0, 1), model)
    ok(post(client, f"{wrong}/verdict", mask=encode_mask(square_mask())))
    assert_errors(client, counts("not settled", 2, 0, 0), model)

    other_task = add(client, number_bundle(tmp_path / "number"), model)
    assert "one version is for segmentation" in other_task["no_comparison"].lower()
    assert "The task would be regression" in other_task["versions"][-1]["objections"][0]


def test_values_are_compared_by_their_tolerance(make_client, store, tmp_path):
    number_bundle(store / "red")
    client, model = make_client(default_model="red", **LIVE), "/v1/models/red"
    accepting = {"risk-10": toy_policy(score="total", thresholds={"total": 1e6})}
    add(client, number_bundle(tmp_path / "accepting", accepting), model)
    for value in (4.2, 0):
        ok(post(client, f"{send(client, UNSURE_NUMBER)}/verdict", value=value))
    assert_errors(client, counts("not settled", 2, 0, 1), model)


def test_it_waits_under_load_and_sees_only_the_random_sample(make_client, reckless):
    client = make_client(audit_rate=0.5, reload_seconds=0.02)
    review, backlog = review_of(client), client.app.state.service.backlog
    draws = iter([0.1, 0.9, 0.2, 0.8])
    review.writer.lottery.random = lambda: next(draws)
    add(client, reckless)
    backlog.images += 1
    send_many(client, [UNSURE, UNSURE, SURE, SURE])
    time.sleep(0.2)
    with review.database.reading() as connection:
        assert connection.scalar(select(func.count()).select_from(shadow_answers)) == 0
    assert compared(client, 0)["workload"]["waiting"] == 2
    backlog.images -= 1
    assert compared(client, 2)["workload"] == counts("not settled", 2, 1, 0)


def test_a_group_counts_once_if_the_promise_is_about_groups(make_client, store, reckless):
    by_group = toy_policy().evidence.model_copy(update={"unit": "group"})
    toy_bundle(store / "groups", policies={"risk-2": toy_policy(evidence=by_group)})
    client = make_client(default_model="groups", **LIVE)
    add(client, reckless, "/v1/models/groups")
    for group in "aab":
        send_many(client, [UNSURE] * 5, group=group)
    assert compared(client, 2, "/v1/models/groups")["workload"] == counts("not settled", 2, 2, 0)


def test_new_thresholds_are_tried_on_a_callers_scores(make_client, store, tmp_path):
    scores_bundle(store / "theirs")
    client, model = make_client(default_model="theirs", **LIVE), "/v1/models/theirs"
    add(client, scores_bundle(tmp_path / "looser", policies={"risk-2": toy_policy(1.0)}), model)
    for red in (0.4, 0.8, 0.98):
        scores = {"red": red, "green": (1 - red) / 2, "blue": (1 - red) / 2}
        ok(client.post("/v1/assess", json={"probabilities": scores}))
    assert compared(client, 3, model)["workload"] == counts("not settled", 3, 2, 1)


def test_only_a_policy_in_use_holds_a_promotion_up(client, reckless, tmp_path):
    send(client)
    assert add(client, reckless)["versions"][1]["objections"] == []
    send(client, SURE, policy="mean", group="any")
    assert problem(client.post(f"{MODEL}/promote")) == (409, "promotion_refused")
    ok(client.post(f"{MODEL}/promote", json={"version": 2, "force": True}))
    (reckless.folder / "trunk.onnx").unlink()
    for folder, expected in ((reckless.folder, 422), (tmp_path / ("x" * 300), 404)):
        assert (
            problem(client.post(f"{MODEL}/versions", json={"bundle": str(folder)}))[0] == expected
        )
