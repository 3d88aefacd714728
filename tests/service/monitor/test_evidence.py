"""Which verdicts can confirm a promise, which can break one, and which can do neither."""

import random

import pytest

from demur.core.assessment import Guarantee, Target
from demur.core.policy import PredictionSets
from demur.core.stats import judge
from demur.monitor.ledger.counts import Counts
from demur.monitor.ledger.measures import sample_measures
from demur.monitor.promises import count_trials
from demur.review.stored_cases import StoredCase, StoredEntry, result_of
from tests.support.audits import entry
from tests.support.both_databases import on_sqlite
from tests.support.review import answer, ok, post, send_many, stats
from tests.support.tasks import SURE_NUMBER, number_bundle
from tests.support.toy import SURE, UNSURE, toy_bundle, toy_policy

TARGET = Target(kind="error", max=0.02)
AUDIT = StoredCase("", "", "", 0, True, 0, 0, "red", None, None, None)


def verdict(reviewer, agrees, seen=False):
    return StoredEntry("", 0, "verdict", "label", None, reviewer, 0, seen, agrees)


def two_fallible_reviewers(chance, wrong):
    """Each sees 70% of the errors, and the second looks only after a verdict against the model."""
    verdicts = [verdict("a", not (wrong and chance.random() < 0.7))]
    if not verdicts[0].agrees:
        verdicts.append(verdict("b", chance.random() > 0.7))
    return verdicts


def one_who_sees_the_answer(chance, wrong):
    return [verdict("a", not (wrong and chance.random() < 0.3), seen=True)]


@pytest.mark.parametrize("review", [two_fallible_reviewers, one_who_sees_the_answer])
def test_reviewers_who_miss_errors_rarely_confirm_a_false_promise(review):
    """The true error is 3%. The wrong way takes every verdict that holds at its word."""
    chance, runs, kept, kept_the_wrong_way = random.Random(0), 60, 0, 0
    measures = {
        result: sample_measures(entry(0, 1, state="closed", result=result), None)
        for result in ("right", "wrong", "prompted", "contested")
    }
    for _ in range(runs):
        counts, statuses, at_their_word = Counts(), set(), set()
        for audits in range(1, 4_001):
            result = result_of(AUDIT, review(chance, chance.random() < 0.03))
            for measure, label in measures[result]:
                counts[measure][label] += 1
            if audits % 1_000 == 0:
                statuses.add(judge(count_trials(TARGET, counts), TARGET.max).status)
                observed = count_trials(TARGET, counts, as_observed=True)
                at_their_word.add(judge(observed, TARGET.max).status)
        kept += "kept" in statuses
        kept_the_wrong_way += "kept" in at_their_word
    assert kept <= 0.05 * runs < 0.3 * runs < kept_the_wrong_way


def test_what_confirms_nothing_is_settled_by_a_third_reviewer_or_a_label(store, make_client):
    guarantee = Guarantee(confidence=0.95, targets=(Target(kind="error", max=0.5),))
    toy_bundle(store / "m", policies={"p": toy_policy(guarantee=guarantee)})
    client = make_client(audit_rate=1, default_model="m")
    prompted, contested, unusable = send_many(client, [SURE] * 3)
    assert ok(post(client, "claim", case=prompted))["blind"]
    ok(post(client, f"{prompted}/opinion"))
    ok(answer(client, prompted, "red"))
    for reviewer, label in (("a", "blue"), ("b", "red")):
        ok(answer(client, contested, label, reviewer))
    ok(answer(client, unusable, "unusable"))

    def basis():
        found = stats(client)["policies"][0]["promises"][0]["basis"]
        return found["count"], found["of"], found["unknown"]

    assert basis() == (0, 0, 3)
    ok(answer(client, contested, "red", "c"))
    assert ok(client.post("/v1/labels", json={"id": prompted, "label": "red"}))["changed"]
    assert basis() == (0, 2, 1)


@on_sqlite
def test_sets_that_miss_the_truth_too_often_are_shown_and_hold_nothing(store, make_client):
    sets = PredictionSets(coverage=0.9, floors=(0.45,))
    toy_bundle(store / "m", policies={"p": toy_policy(sets=sets)})
    client = make_client(audit_rate=1, default_model="m")
    covered, *missed = send_many(client, [SURE] + [UNSURE] * 6)
    ok(answer(client, covered, "red"))
    for case in missed:
        ok(answer(client, case, "none_of_these"))
    coverage = stats(client)["policies"][0]["coverage"]
    assert (coverage["target"]["max"], coverage["status"]) == (0.1, "broken")
    assert (coverage["observed"]["count"], coverage["observed"]["of"]) == (6, 7)
    assert "misses the truth" in client.get("/monitor").text
    assert not ok(make_client(default_model="m").get("/v1/models/m"))["held"]


@on_sqlite
def test_intervals_are_judged_by_their_own_ends(store, make_client):
    number_bundle(store / "m")
    client = make_client(audit_rate=1, default_model="m")
    for place in (0.01, 0.99, 1.01):
        reply = ok(client.post("/v1/predict", content=SURE_NUMBER))
        low, high = reply["prediction"]["interval"]
        ok(post(client, f"{reply['referral']['case']}/verdict", value=low + place * (high - low)))
    observed = stats(client)["policies"][0]["coverage"]["observed"]
    assert (observed["count"], observed["of"]) == (1, 3)
