"""A policy that stops early is fitted on exactly what it then serves."""

import numpy as np
import pytest
from scipy import stats

import demur
from demur.core.assessment import Target
from demur.core.policy import STOPPABLE, Stopping
from demur.tasks.classification import Classification, softmax
from demur.tasks.task import summarise
from demur_training.calibration.observations import observe
from demur_training.calibration.sweep import Sweep
from demur_training.data import load_dataset
from demur_training.tasks.reading import open_source
from tests.support import data
from tests.support.toy import toy_bundle, toy_policy

# Hasty, so that early and full answers often differ.
HASTY = Stopping(after=(2, 5, 20), standard_errors=0.3)


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return data.write_colours(tmp_path_factory.mktemp("colours"), 600, blur=70)


@pytest.mark.parametrize("score", STOPPABLE)
def test_the_standard_error_is_the_real_one(score):
    draws = softmax(np.random.default_rng(0).normal([2, 0, 0], 0.7, size=(4_000, 30, 3)))
    task, stopping = Classification(tuple("abc")), Stopping(after=(30,), standard_errors=1)
    look = task.early_look(stopping, score, summarise(task, draws), draws)
    values = look.values[:, 0]
    assert (look.bounds[:, 0] - values).mean() == pytest.approx(values.std(), rel=0.06)
    if score == "predictive_entropy":
        assert values == pytest.approx(stats.entropy(draws.mean(axis=1), axis=1))


@pytest.mark.parametrize("threshold", [0.05, 0.4, 0.75])
def test_the_replay_is_what_is_served(tmp_path, colours, threshold):
    policy = toy_policy(threshold, stopping=HASTY, always_refer=("blue",))
    model = demur.load(toy_bundle(tmp_path / "toy", rate=0.6, policies={"fast": policy}).folder)
    dataset = load_dataset(
        open_source(colours).with_classes(model.classes), model.bundle.manifest.preprocessing
    )
    seen = observe(model, dataset, np.arange(600), "", stoppings=[HASTY])
    replay, served = seen.decide(policy), model.assess(dataset.pixels)

    assert [result.referral.refer for result in served] == replay.referred.tolist()
    assert [result.samples for result in served] == np.take([2, 5, 20, 100], replay.look).tolist()
    assert [result.referral.value for result in served] == pytest.approx(replay.values, abs=1e-5)
    assert {result.samples for result in served if result.referral.refer} == {100}
    assert all(result.referral.guarantee for result in served)
    assert len({result.samples for result in served}) >= 3

    accepted = [
        (r.prediction.label, model.classes[k])
        for r, k in zip(served, seen.labels, strict=True)
        if not r.referral.refer
    ]
    as_red = [truth for label, truth in accepted if label == "red"]
    tally = Sweep.of(seen, policy, policy.score).count(
        Target(kind="error", label="red", max=0.1), np.array([threshold])
    )
    assert np.ravel(tally).tolist() == [len(as_red) - as_red.count("red"), len(as_red)]
    assert {result.samples for result in model.assess(dataset.pixels[:9], samples=40)} == {40}


def test_calibrate_fast(store, colours):
    risk = (
        "calibrate",
        store / "colours",
        colours,
        "--rule",
        "risk",
        "--max-error",
        "10%",
        "--fast",
    )
    assert "--fast needs the score" in data.demur(*risk, "--score", "sigma_pred")
    assert data.demur(*risk) is None
    result = demur.load(store / "colours").predict(np.uint8([[[255, 0, 0]]]), policy="risk-10-fast")
    assert (result.samples, result.referral.refer, result.referral.calibrated) == (6, False, True)
