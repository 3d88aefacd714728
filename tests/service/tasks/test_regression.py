import json

import numpy as np
import pytest

import demur
from demur.tasks import open_task
from tests.support.tasks import SURE_NUMBER, UNSURE_NUMBER, number_bundle
from tests.support.toy import toy_policy

TASK = open_task("regression", (), 0.1)


def test_the_interval_follows_the_image_and_a_noisy_one_is_referred(tmp_path):
    model = demur.load(number_bundle(tmp_path / "redness").folder)
    sure, unsure = model.predict(SURE_NUMBER), model.predict(UNSURE_NUMBER)
    assert sure.prediction.value == pytest.approx(8, abs=0.6)
    assert (sure.referral.refer, unsure.referral.refer) == (False, True)
    for reply in (sure, unsure):
        value, reach = reply.prediction.value, 1.6 * reply.uncertainty.total
        assert reply.prediction.interval == pytest.approx((value - reach, value + reach))
    assert unsure.uncertainty.aleatoric > 10 * sure.uncertainty.aleatoric
    assert model.predict(SURE_NUMBER, samples=5).prediction.interval is None


def test_the_total_is_the_spread_of_values_drawn_with_their_noise():
    random = np.random.default_rng(0)
    outputs = random.normal([1e6, -1], 0.7, (1, 30, 2))
    totals = TASK.totals(1)
    for chunk in np.array_split(outputs, 4, axis=1):
        totals.add(np.arange(1), TASK.to_draws(chunk))
    summary, (values, logs) = totals.summary(), outputs[0].T
    noisy = random.normal(values, np.exp(logs / 2), (20_000, 30))
    assert summary.predicted == pytest.approx(values.mean())
    assert summary.scores["epistemic"] == pytest.approx(values.std())
    assert summary.scores["aleatoric"] == pytest.approx((noisy - values).std(), rel=0.01)
    assert summary.scores["total"] == pytest.approx(noisy.std(), rel=0.01)


@pytest.mark.parametrize("draw", [(np.nan, 0), (np.inf, 0), (0, 1e4)])
def test_a_draw_that_is_no_number_leaves_no_score(draw):
    totals = TASK.totals(1)
    totals.add(np.arange(1), TASK.to_draws(np.float32([[(1, 0), draw]])))
    assert np.isnan(list(totals.summary().scores.values())).all()


def test_a_value_is_wrong_only_past_the_tolerance():
    wrong = TASK.is_wrong([0.4, 0.2, 0.401, None], [0.3] * 4)
    assert wrong.tolist() == [False, False, True, True]


def test_without_a_policy_every_value_is_referred(tmp_path):
    reply = demur.load(number_bundle(tmp_path / "new", policies={}).folder).predict(SURE_NUMBER)
    assert (reply.referral.reasons, reply.prediction.interval) == (("uncertified",), None)


def test_a_classifiers_policy_is_refused(tmp_path):
    with pytest.raises(demur.BundleError, match="'theirs' that is not for regression"):
        number_bundle(tmp_path / "mixed", policies={"theirs": toy_policy()})


def test_another_tolerance_is_another_version(tmp_path):
    manifest = number_bundle(tmp_path / "edited").folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"error_limit": 0.5}))
    with pytest.raises(demur.BundleError, match="was fitted for model version"):
        demur.load(manifest.parent)
