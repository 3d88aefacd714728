import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from demur.core.errors import StorageError
from demur.monitor.drift import LIMIT, MOST_CHARTS, Detector, DriftState
from demur.monitor.ledger.counts import DAY
from demur.monitor.ledger.streams import read_streams
from demur.monitor.traffic import SeenImage, TrafficRecorder
from tests.support.audits import arrive, entry
from tests.support.both_databases import on_sqlite
from tests.support.review import (
    WEBHOOK_SECRET,
    eventually,
    receiving,
    review_of,
    send,
    send_many,
    stats,
)
from tests.support.simulated_traffic import calibrate, traffic
from tests.support.toy import SURE, UNSURE, picture, toy_bundle, toy_policy


def alarms(evidence, observations):
    return Detector(evidence).observe(DriftState(), observations)


@pytest.mark.parametrize("calibration_size", [60, 1_000])
def test_unchanged_traffic_is_silent_however_rough_the_calibration(calibration_size):
    chance = np.random.default_rng(calibration_size)
    for _ in range(12):
        assert alarms(calibrate(chance, calibration_size), traffic(chance, 8_000)) == []


@pytest.mark.parametrize(
    ("shift", "signals"),
    [(1, {"more_referrals", "higher_scores"}), (-1, {"fewer_referrals", "lower_scores"})],
)
def test_a_shift_raises_the_alarm_and_its_end_clears_it(shift, signals):
    chance = np.random.default_rng(0)
    stretches = [traffic(chance, 2_000, by) for by in (0, shift, 0)]
    raised, cleared = alarms(calibrate(chance, 5_000), [o for part in stretches for o in part])
    assert 2_000 < raised.image < 2_300
    assert raised.signal in signals
    assert (raised.cleared_at, cleared.cleared_at is not None) == (None, True)


@given(st.integers(1, 100_000), st.floats(0, 1))
def test_no_share_that_calibration_allows_makes_a_chart_grow(images, rate):
    """The premise of the bound on false alarms, with SciPy's interval as the oracle."""
    referred = round(rate * images)
    counts = {"images": images, "referred": referred}
    detector = Detector(toy_policy().evidence.model_copy(update=counts))
    assert len(detector.charts) <= MOST_CHARTS
    for share in binomtest(referred, images).proportion_ci(0.9975):
        for chart in (chart for chart in detector.charts if chart.edge is None):
            ratio = share * math.exp(chart.on_event) + (1 - share) * math.exp(chart.otherwise)
            assert ratio <= 1 + 1e-9


def test_false_alarms_are_as_rare_as_stated_at_the_edge_of_what_calibration_allows():
    """The mean run of one chart to its alarm, solved as a Markov chain."""
    evidence = toy_policy().evidence
    share = binomtest(evidence.referred, evidence.images).proportion_ci(0.9975).high
    chart, step = Detector(evidence).charts[0], 0.02
    sums = np.arange(0, LIMIT, step)
    moves = np.zeros((len(sums), len(sums)))
    for change, chance in ((chart.on_event, share), (chart.otherwise, 1 - share)):
        # A move between two states of the grid is shared between them.
        reached = np.maximum(sums + change, 0)
        nearness = np.maximum(1 - abs(reached[:, None] - sums) / step, 0)
        moves += chance * nearness
    mean_run = np.linalg.solve(np.eye(len(sums)) - moves, np.ones(len(sums)))[0]
    assert 100_000 < mean_run / MOST_CHARTS < 5_000_000


def test_storing_the_state_between_images_changes_nothing():
    chance = np.random.default_rng(1)
    evidence, observations = (
        calibrate(chance, 2_000),
        traffic(chance, 300, 1.5) + traffic(chance, 900),
    )
    detector, state, news = Detector(evidence), DriftState(), []
    for observation in observations:
        state = DriftState.model_validate_json(state.model_dump_json())
        news += detector.observe(state, [observation])
    assert news == alarms(evidence, observations) != []


def test_each_group_counts_once_however_many_interleave(store, make_client):
    by_group = toy_policy().evidence.model_copy(update={"unit": "group"})
    toy_bundle(store / "slides", policies={"risk-2": toy_policy(evidence=by_group)})
    client = make_client(default_model="slides")
    arrive(client, [(UNSURE, "odd slide")] * 200)
    assert stats(client)["policies"][0]["drift"]["alarm"] is False
    for _ in range(2):
        arrive(client, [(SURE, f"slide {index}") for index in range(300)])
    assert stats(client)["policies"][0]["drift"]["images"] == 301


@on_sqlite
def test_an_alarm_is_shown_whatever_the_period(client, skip_ahead):
    send_many(client, [UNSURE] * 40)
    stats(client)
    skip_ahead(40 * DAY)
    (policy,) = stats(client, days=1)["policies"]
    assert (policy["images"], policy["drift"]["alarm"]) == (0, True)
    assert (
        "changed since calibration</h2>colours under risk-2" in client.get("/monitor?days=1").text
    )
    assert 'demur_drift_alarm{model="colours",policy="risk-2"} 1.0' in client.get("/metrics").text


@on_sqlite
@pytest.mark.parametrize("flushes_fail", [True, False])
def test_an_outage_is_not_drift_and_nor_are_the_retries_after_it(client, monkeypatch, flushes_fail):
    review, chance = review_of(client), np.random.default_rng(0)
    send(client, SURE)
    stats(client)
    with review.database.reading() as connection:
        (stream,) = read_streams(connection).values()
    stream = stream.model_copy(update={"evidence": calibrate(chance, 5_000)})
    recorder = TrafficRecorder(review.database, review.outbox)

    def serve(observations, *, refusing=False):
        for seen in observations:
            image = SeenImage(stream, entry(referred=seen.referred, score=seen.score))
            request = recorder.note([image], counted=seen.referred, pending=seen.referred)
            if seen.referred:
                request.settle(stored=not refusing)
        recorder.flush()

    def fail():
        raise StorageError("The database is not available.")

    during = traffic(chance, 1_000)
    with monkeypatch.context() as patch:
        if flushes_fail:
            patch.setattr(review.database, "writing", fail)
        serve(during, refusing=True)
    serve([seen for seen in during if seen.referred])
    serve(traffic(chance, 200))
    drift = stats(client)["policies"][0]["drift"]
    assert (drift["alarms"], 200 < drift["images"] < 220) == ([], True)
    serve(traffic(chance, 300, shift=-2))
    assert stats(client)["policies"][0]["drift"]["alarm"] is True


def test_replicas_share_one_detector_and_report_its_alarm_once(make_client):
    with receiving() as receiver:
        hook = {"webhook_url": receiver.url, "webhook_secret": WEBHOOK_SECRET}
        one, other = make_client(**hook), make_client(**hook)
        send_many(one, [SURE, SURE, picture((200, 60, 60)), picture((180, 90, 90)), UNSURE])
        send_many(one, [UNSURE] * 18)
        assert stats(one)["policies"][0]["drift"]["alarm"] is False
        send_many(other, [UNSURE] * 18)
        drift = stats(other)["policies"][0]["drift"]
        assert (drift["alarm"], drift["images"], drift["level"]) == (True, 41, 1)
        eventually(lambda: stats(one)["webhook"]["waiting"] == 0)
    (message,) = receiver.messages
    assert (message["type"], message["data"]["alarm"]) == ("drift.raised", drift["alarms"][0])
