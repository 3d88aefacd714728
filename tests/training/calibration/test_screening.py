"""Sensitivity, specificity and prevalence. `benchmarks/calibration.py` makes 1,000 runs of each."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from demur.bundles import Bundle
from demur.core.assessment import Screening, Target
from demur.core.decision import failures_and_trials
from demur.core.errors import DataError
from demur.core.policy import Budget
from demur.tasks.classification import Classification, softmax
from demur.tasks.task import summarise
from demur_training.calibration.observations import Observations
from demur_training.calibration.population import Population
from demur_training.calibration.requests import Request
from demur_training.calibration.rules import fit_policy
from demur_training.calibration.screening import Bands
from demur_training.calibration.sweep import Sweep
from tests.support.data import demur, write_colours
from tests.support.simulated import Screened, asking
from tests.support.toy import toy_policy

WORLD = Screened()
BOTH = asking(false_negative=0.05, false_positive=0.1)


def allowed(runs):
    return stats.binom.ppf(0.999, runs, 0.05)


def three_classes(count, seed):
    generator = np.random.default_rng(seed)
    task, labels = Classification(tuple("abc")), generator.integers(3, size=count)
    logits = 2 * (generator.normal(size=(count, 3)) + 2 * np.eye(3)[labels])
    return Observations(task, labels, summarise(task, softmax(logits)[:, None]))


def rate(target, seen, policy):
    served = seen.decide(policy)
    flags = failures_and_trials(
        target,
        seen.task,
        ~served.referred,
        seen.task.is_wrong(served.predicted, seen.labels),
        served.predicted,
        seen.labels,
    )
    return [int(each.sum()) for each in flags]


@pytest.mark.parametrize("kind", ["false_negative", "false_positive"])
def test_one_target_holds_by_moving_the_cut_and_the_empirical_cut_does_not(kind):
    policies = list(WORLD.calibrations(asking(**{kind: 0.03}), 100, images=600))
    assert sum(map(WORLD.is_broken, policies)) <= allowed(100)
    assert all(policy.evidence.referred == 0 for policy in policies)
    assert np.median([WORLD.true_rates(policy)[kind] for policy in policies]) > 0.008

    broken = 0
    for seed, policy in enumerate(policies):
        seen = WORLD.sample(np.random.default_rng(seed), 600)
        label, share = (1, 0.03) if kind == "false_negative" else (0, 0.97)
        cut = np.quantile(seen.summary.mean[seen.labels == label, 1], share)
        screening = Screening(label="rare", rule_out=cut, rule_in=cut)
        broken += WORLD.is_broken(policy.model_copy(update={"screening": screening}))
    assert broken > 2 * allowed(100)


def test_both_targets_hold_together_and_two_separate_cuts_do_not():
    policies = list(WORLD.calibrations(BOTH, 40))
    assert sum(map(WORLD.is_broken, policies)) <= allowed(40)
    assert np.median([WORLD.true_rates(policy)["referred"] for policy in policies]) < 0.3

    # Each cut meets its target on its own. Referring what lies between takes away right answers.
    rule_out, rule_in = (
        next(WORLD.calibrations(asking(**{each.kind: each.max}), 1, 20_000)).screening.rule_in
        for each in BOTH.targets
    )
    separate = Screening(label="rare", rule_out=rule_out, rule_in=rule_in)
    assert WORLD.is_broken(policies[0].model_copy(update={"screening": separate}))


def test_a_looser_screening_target_never_refers_more():
    def referred(**rates):
        return next(WORLD.calibrations(asking(**rates), 1)).evidence.referred

    for looser in ("false_negative", "false_positive"):
        others = {"false_negative": 0.06, "false_positive": 0.06}
        counts = [referred(**others | {looser: most}) for most in (0.005, 0.02, 0.04, 0.08, 0.5)]
        assert counts == sorted(counts, reverse=True)
        assert counts[-1] == 0 < counts[-2]


def test_what_cannot_be_certified_refers_everything_and_says_why():
    for request in (BOTH, asking(false_negative=0.01)):
        policy = next(WORLD.calibrations(request, 1, images=60))
        assert (policy.certified, policy.screening, policy.evidence.referred) == (False, None, 60)
        assert "60 images cannot certify that sensitivity for 'rare'" in policy.shortfall


def test_the_counts_of_the_search_are_those_of_the_served_decision():
    seen = replace(three_classes(500, 0), unfamiliarity=np.linspace(0, 1, 500))
    policy = toy_policy(None, score="least_confidence", thresholds={"least_confidence": None})
    policy = policy.model_copy(update={"unfamiliar_above": 0.9, "always_refer": ("c",)})
    bands = Bands.around(0.2, policy, "a", seen, limits_score=True)
    steps = bands.steps[::25]
    for kind in ("error", "missed", "false_negative", "false_positive"):
        target = Target(kind=kind, label="a", max=0.1)
        served = [rate(target, seen, bands.policy_at(int(step))) for step in steps]
        assert np.transpose(bands.sweep(seen).count(target, steps)).tolist() == served


def test_among_three_classes_an_error_target_holds_beside_screening():
    request = asking(label="a", false_negative=0.03, error=0.04)
    images = three_classes(1_000, 0), three_classes(4_000, 1)
    policy, error_alone = fit_policy(request, *images), fit_policy(asking(error=0.04), *images)
    fresh = three_classes(50_000, 2)
    for target in request.targets:
        failures, trials = rate(target, fresh, policy)
        assert failures / trials < target.max
    assert fresh.decide(policy).referred.mean() < fresh.decide(error_alone).referred.mean() + 0.15


def test_an_error_target_holds_at_another_prevalence_and_ignoring_it_does_not():
    policies = list(WORLD.calibrations(asking(prevalence=0.6, error=0.05), 40))
    assert sum(map(WORLD.is_broken, policies)) <= allowed(40)
    assert sum(policy.certified for policy in policies) > 30
    promise = {"guarantee": policies[0].guarantee}
    ignoring = [p.model_copy(update=promise) for p in WORLD.calibrations(asking(error=0.05), 40)]
    assert sum(map(WORLD.is_broken, ignoring)) > 3 * allowed(40)


def test_a_budget_holds_at_another_prevalence():
    world = Screened(prevalence=0.05)
    budget = Budget(max_referred=0.1, confidence=0.95, prevalence={"rare": 0.5})
    request = Request("budget", "least_confidence", budget=budget)
    assert sum(map(world.is_broken, world.calibrations(request, 60, 1_000))) <= allowed(60)
    plain = replace(request, budget=budget.model_copy(update={"prevalence": None}))
    ignoring = [
        p.model_copy(update={"budget": budget}) for p in world.calibrations(plain, 5, 1_000)
    ]
    assert all(map(world.is_broken, ignoring))


def test_predictive_values_follow_the_prevalence_and_sensitivity_uses_every_image():
    plain, rarer = (
        next(WORLD.calibrations(asking(prevalence=share, false_negative=0.05), 1, 20_000))
        for share in (None, 0.02)
    )
    assert rarer.screening == plain.screening
    rates = WORLD.true_rates(rarer)
    found, false_alarms = 0.02 * (1 - rates["false_negative"]), 0.98 * rates["false_positive"]
    assert rarer.evidence.screening["PPV"] == pytest.approx(found / (found + false_alarms), rel=0.1)


def test_an_image_that_the_subsample_lacks_counts_as_a_failure():
    seen = WORLD.sample(np.random.default_rng(0), 200)
    sweep = Sweep(seen, np.zeros((200, 1)), seen.labels[:, None], {"rare": 0.9})
    drawn = Population.draw(seen, sweep.prevalence)
    vars(sweep)["population"] = replace(drawn, missing=2)
    failures, trials = sweep.count(Target(kind="error", max=0.1), np.ones(1))
    assert (failures[0], trials[0]) == (2, drawn.rows.sum() + 2)


def test_a_prevalence_needs_images_of_its_class():
    seen = WORLD.sample(np.random.default_rng(0), 200)
    with pytest.raises(DataError, match="images of 'rare'"):
        fit_policy(asking(prevalence=0.1, error=0.1), seen, seen.take(seen.labels == 0))


def test_the_reply_and_the_case_carry_the_label_that_the_policy_decided(
    store, tmp_path, make_client
):
    colours = write_colours(tmp_path / "colours", 300, blur=70)
    options = ("--rule", "risk", "--min-sensitivity", "red=95%", "--prevalence", "red=20%")
    assert demur("calibrate", store / "colours", colours, *options, "--default") is None
    screening = Bundle.open(store / "colours").policies["screening"].screening
    client, overruled = make_client(audit_rate=1), 0
    for image in sorted((colours / "green").iterdir())[:15]:
        reply = client.post("/v1/predict", content=image.read_bytes()).json()
        label, probabilities = reply["prediction"]["label"], reply["probabilities"]
        assert (label == "red") == (probabilities["red"] > screening.rule_in)
        assert reply["referral"]["screening"] == screening.model_dump()
        assert reply["referral"]["guarantee"]["prevalence"] == {"red": 0.2}
        if label != (likeliest := max(probabilities, key=probabilities.get)):
            overruled += 1
            assert reply["runner_up"]["label"] == likeliest
            case = client.get(f"/v1/cases/{reply['referral']['case']}").json()
            assert case["assessment"]["prediction"]["label"] == "red"
    assert overruled
