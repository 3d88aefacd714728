"""The time a verdict, the reviewer hours and the costs in use."""

import random
import re
import time
from types import SimpleNamespace

import pytest

from demur.core.costs import Prices, saving
from demur.monitor.ledger.counts import Counts
from demur.monitor.ledger.measures import Measure
from demur.monitor.workload import workload
from tests.support.audits import settle
from tests.support.both_databases import on_sqlite
from tests.support.review import answer, claim, ok, review_of, send_many, stats
from tests.support.toy import SURE, UNSURE, toy_bundle, toy_policy

PRICES = Prices(review=2, by_class={"green": 100}, other=10)


@pytest.fixture
def clock(monkeypatch):
    """That of leases and verdicts. It began two hours ago, and moves only when told."""
    clock = SimpleNamespace(now=time.time() - 7_200)
    for module in ("claims", "verdicts", "stored_cases"):
        monkeypatch.setattr(f"demur.review.{module}.time", SimpleNamespace(time=lambda: clock.now))
    return clock


def test_a_verdict_is_timed_without_preloading_breaks_corrections_or_labels(make_client, clock):
    client, began = make_client(audit_rate=0, readers=2), clock.now
    send_many(client, [UNSURE] * 12, tag="site:a")
    current = claim(client)
    for seconds in (10, 20, 10, 20, 1_500, 10, 20):
        claim(client, case=current)
        preloaded = claim(client, skip=[current])
        clock.now += seconds / 2
        claim(client, case=current)
        clock.now += seconds / 2
        ok(answer(client, current, "red"))
        answered, current = current, preloaded
    claim(client, case=answered)
    clock.now += 40
    ok(answer(client, answered, "green"))
    ok(client.post("/v1/labels/file", content=f"id,label\n{current},red"))
    ok(answer(client, answered, "green", "never claimed it"))
    send_many(client, [UNSURE], tag="site:b")

    here, there = (stats(client, tag=f"site:{site}") for site in "ab")
    work = here["policies"][0]["workload"]
    assert (work["looks"], work["verdict_seconds"], work["costs"]) == (24, 15, None)
    assert here["reviewer_hours_a_day"] == work["hours_a_day"] == pytest.approx(24 * 15 / 3_600)
    assert there["reviewer_hours_a_day"] is None
    assert stats(client)["reviewer_hours_a_day"] == pytest.approx(26 * 15 / 3_600)
    assert "reviewing everything takes 0.1" in client.get("/models").text
    first = time.strftime("%Y-%m-%d", time.gmtime(began))
    report = client.get("/v1/audit-report", params={"first": first}).text
    assert re.search(r"<td>24</td>\s*<td>15.0 s</td>\s*<td>0\.(09|1)", report)


@on_sqlite
def test_costs_in_use_equal_a_count_by_hand_and_stay_within_a_tag(store, make_client):
    toy_bundle(store / "m", policies={"p": toy_policy(guarantee=None, rule="cost", prices=PRICES)})
    client = make_client(default_model="m", audit_rate=0.5)
    review_of(client).writer.lottery.seed(0)
    audits = list(filter(None, send_many(client, [SURE] * 30, tag="site:a")))
    referrals = send_many(client, [UNSURE] * 10, tag="site:a")
    send_many(client, [UNSURE] * 5, tag="site:b")
    assert stats(client, tag="site:a")["policies"][0]["workload"]["costs"] is None

    said = ok(client.get(f"/v1/cases/{referrals[0]}"))["assessment"]["prediction"]["label"]
    other = "blue" if said != "blue" else "red"
    settle(client, dict(zip(audits, ["green", "blue", *["red"] * 6], strict=False)))
    settle(client, dict(zip(referrals, [other, said], strict=False)))
    costs = stats(client, tag="site:a")["policies"][0]["workload"]["costs"]
    slipped = 30 * (100 + 10) / 8
    assert costs["policy"] == pytest.approx(25 * (2 * (10 + len(audits)) + slipped))
    assert costs["reviewing_everything"] == 2_000
    assert costs["reviewing_nothing"] == pytest.approx(25 * (slipped + 10 * 10 / 2))
    (elsewhere,) = stats(client, tag="site:b")["policies"]
    assert elsewhere["workload"]["costs"]["saved_against_everything"] == 0
    assert elsewhere["workload"]["costs"]["saved_against_nothing"] is None
    assert "a) makes a loss" in client.get("/monitor").text
    report = client.get("/v1/audit-report").text
    assert saving(costs["saved_against_everything"]) in report
    assert saving(costs["saved_against_nothing"]) in report


def test_audits_are_weighed_by_their_chance_where_a_plain_share_would_mislead():
    chance, counts = random.Random(0), Counts()
    # The guard audits more while errors are many.
    for images, error, rate in ((90_000, 0.01, 0.05), (10_000, 0.1, 0.5)):
        counts[Measure.ACCEPTED][""] += images
        for _ in range(round(images * rate)):
            is_wrong = chance.random() < error
            counts[Measure.FOUND_WRONG if is_wrong else Measure.FOUND_RIGHT][repr(rate)] += 1
            counts[Measure.ALONE_LACKING][f"{rate} green"] += is_wrong
    found = workload(counts, 1, None, 1, PRICES).costs.reviewing_nothing
    assert found == pytest.approx(1_000 * 0.019 * 100, rel=0.15)
    assert 1_000 * counts.total(Measure.FOUND_WRONG) / 9_500 * 100 > 2 * found
