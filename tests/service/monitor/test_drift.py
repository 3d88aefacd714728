import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from demur.monitor.drift import LIMIT, MOST_CHARTS, Detector, DriftState, Observation
from tests.support.review import WEBHOOK_SECRET, eventually, receiving, send_many, stats
from tests.support.simulated_traffic import NOW, calibrate, traffic
from tests.support.toy import SURE, UNSURE, picture, toy_policy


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
    assert math.exp(LIMIT) / MOST_CHARTS == pytest.approx(100_000)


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


def test_one_odd_slide_is_one_observation_if_calibration_counted_by_group():
    by_image = toy_policy().evidence
    by_group = by_image.model_copy(update={"unit": "group"})
    one_slide = [Observation(NOW, True, 1.0, "slide")] * 200
    many_slides = [Observation(NOW, True, None, f"slide {index}") for index in range(200)]
    assert [len(alarms(by_image, one_slide)), len(alarms(by_group, one_slide))] == [1, 0]
    assert len(alarms(by_group, many_slides)) == 1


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
