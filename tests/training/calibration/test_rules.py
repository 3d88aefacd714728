import re
from dataclasses import replace

import numpy as np
import pytest

from demur.core.assessment import Guarantee, Target
from demur.core.policy import Budget
from demur.tasks.classification import Classification
from demur_training.calibration.requests import Request, risk_request
from demur_training.calibration.rules import fit_policy
from tests.support.simulated import observations, simulate

BUDGET = Request("budget", budget=Budget(max_referred=0.1, confidence=0.95))


def perfect(count):
    return observations(np.zeros(count), np.zeros(count, bool))


def test_two_percent_takes_149_equal_images_without_an_error():
    assert fit_policy(risk_request(0.02), perfect(50), perfect(149)).threshold == 0
    policy = fit_policy(risk_request(0.02), perfect(50), perfect(148))
    assert "148 images cannot certify" in policy.shortfall
    assert perfect(5).decide(policy).referred.all()


def test_tied_scores_are_accepted_or_referred_together():
    # Three in four share the lowest score, and 3% of them are wrong, all at the end.
    seen = observations(np.repeat([0.0, 0.5], [3_000, 1_000]), np.arange(4_000) >= 2_910)
    assert fit_policy(risk_request(0.02), seen, seen).threshold is None
    assert fit_policy(risk_request(0.05), seen, seen).evidence.referred == 1_000


def test_the_number_of_images_asked_for_is_about_right():
    def policy(count, seed):
        generator = np.random.default_rng(seed)
        return fit_policy(
            risk_request(0.02), *(simulate(generator, n, 0.05) for n in (1_000, count))
        )

    asked = int(re.search(r"about ([\d,]+)", policy(100, 0).shortfall)[1].replace(",", ""))
    assert 300 < asked < 3_000
    assert sum(policy(asked, seed).certified for seed in range(20)) >= 5


def test_a_model_that_is_not_good_enough_is_not_told_to_add_images():
    seen = observations(np.zeros(2_000), np.arange(2_000) % 5 == 0)
    assert "unlikely to help" in fit_policy(risk_request(0.02), seen, seen).shortfall


def test_a_target_for_a_rare_class_tightens_the_threshold():
    generator = np.random.default_rng(0)
    guide, seen = (simulate(generator, 20_000, 0.01, rare=0.02, rare_slope=1) for _ in range(2))
    overall = risk_request(0.02)
    targets = (*overall.guarantee.targets, Target(kind="missed", label="rare", max=0.05))
    by_class = replace(overall, guarantee=Guarantee(confidence=0.95, targets=targets))
    missed = [
        (guide.wrong & ~guide.decide(fit_policy(request, guide, seen)).referred)[
            guide.labels == 1
        ].mean()
        for request in (overall, by_class)
    ]
    assert missed[0] > 0.4
    assert 0.01 < missed[1] < 0.05


def test_mean_and_median_are_those_of_the_errors():
    seen = observations(np.array([0.1, 0.2, 0.3, 0.7, 0.9]), np.array([0, 1, 1, 1, 0], bool))
    for rule, expected in (("mean", 0.4), ("median", 0.3)):
        policy = fit_policy(Request(rule), seen, seen, unfamiliar_above=1)
        assert policy.thresholds == pytest.approx(dict.fromkeys(Classification.scores, expected))
        assert (policy.unfamiliar_above, policy.guarantee) == (None, None)
    assert "answered wrongly" in fit_policy(Request("mean"), perfect(9), perfect(9)).shortfall


def test_the_budget_counts_unfamiliar_and_always_referred_images():
    generator = np.random.default_rng(0)
    seen = replace(simulate(generator, 4_000, 0, rare=0.03), unfamiliarity=generator.random(4_000))
    policy = fit_policy(replace(BUDGET, always_refer=("rare",)), seen, seen, unfamiliar_above=0.97)
    assert 0.085 < seen.decide(policy).referred.mean() == policy.evidence.referred / 4_000 < 0.1
    assert policy.threshold > 0.95
    assert "whatever their score" in fit_policy(BUDGET, seen, seen, 0.8).shortfall
    assert "about 29 would" in fit_policy(BUDGET, perfect(28), perfect(28)).shortfall


def test_auto_chooses_on_the_guide_alone():
    def favouring(name, seed):
        seen = simulate(np.random.default_rng(seed), 2_000)
        seen.summary.scores[name] = seen.wrong.astype(float)
        return seen

    request = replace(BUDGET, score="auto")
    assert (
        fit_policy(request, favouring("sigma_model", 0), favouring("sigma_pred", 1)).score
        == "sigma_model"
    )
