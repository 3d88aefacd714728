"""Limits by finding: against MAPIE, and by simulation where the true rates are known."""

from dataclasses import replace

import numpy as np
import pytest
from mapie.risk_control import MultiLabelClassificationController
from scipy.special import expit
from scipy.stats import binom

from demur import load
from demur.core.assessment import Guarantee, Target
from demur.core.errors import OptionError
from demur.tasks import open_task
from demur.tasks.multilabel import ABSENT, UNKNOWN
from demur.tasks.task import summarise
from demur_training.calibration.observations import Observations
from demur_training.calibration.requests import CLASS_TARGET, Request, TaskCalibration
from demur_training.calibration.rules import fit_policy, search_for
from tests.support.tasks import FINDINGS, findings_bundle

CUTS, SCORE = np.array([0.5, 0.3, 0.5]), "least_confidence"
TASK = open_task("multilabel", FINDINGS, settings={"cuts": CUTS})
# Each further score would get a search of its own.
TASK.scores = {SCORE: TASK.scores[SCORE]}
TARGETS = (
    Target(kind="missed", label="rust", max=0.1),
    Target(kind="missed", label="moss", max=0.1),
    Target(kind="error", label="crack", max=0.1),
)


def asking(*targets, confidence=0.8, **more):
    return Request("risk", SCORE, Guarantee(confidence=confidence, targets=targets), **more)


def sample(generator, count):
    """Probabilities that are true to their word, and the findings."""
    chances = expit(generator.normal([-2, -3, 0], 4, (count, 3)))
    return chances, generator.random(chances.shape) < chances


def observed(chances, marks):
    return Observations(TASK, TASK.truths_of(marks), summarise(TASK, chances[:, None]))


def rates(chances, present, threshold):
    """Those of TARGETS, from the definitions alone."""
    odds = chances / (1 - chances) * (1 - CUTS) / CUTS
    accepted = (np.minimum(odds, 1) / (1 + odds)).max(axis=1) <= threshold
    said = chances > CUTS
    missed = [(accepted & ~said[:, k])[present[:, k]].mean() for k in (0, 1)]
    return np.array(
        [
            *missed,
            (~present[:, 2])[accepted & said[:, 2]].sum() / max(1, (accepted & said[:, 2]).sum()),
        ]
    )


@pytest.mark.parametrize("number", [0, 1])
def test_a_limit_on_misses_is_mapies_recall_with_referral_as_a_find(number):
    generator, target = np.random.default_rng(0), TARGETS[number]
    guide, (chances, present) = observed(*sample(generator, 60)), sample(generator, 1_200)
    seen = observed(chances, present)
    policy = fit_policy(asking(target), guide, seen)
    search = search_for(policy, guide, seen, SCORE)
    # MAPIE finds what lies above its threshold: all that the model said, and all that is referred.
    found = np.where(chances[:, number] > CUTS[number], 1, seen.summary.scores[SCORE])
    found = found[present[:, number], None]

    def mapie(bound):
        controller = MultiLabelClassificationController(
            lambda given: given, "recall", "rcps", 0.9, 0.8, bound, search.grid
        )
        return controller.calibrate(found, np.ones_like(found, int))

    loose, tight = mapie("hoeffding"), mapie("wsr")
    failures, trials = search.calibration.count(target, search.grid)
    assert failures / trials == pytest.approx(loose.r_hat)
    assert loose.best_predict_param[0] <= policy.threshold < search.grid[-1]
    of_guide = np.sort(guide.summary.scores[SCORE])
    steps = np.searchsorted(of_guide, [policy.threshold, tight.best_predict_param[0]])
    assert abs(steps[0] - steps[1]) <= 3


def test_the_limits_hold_together_and_unknown_findings_cannot_help_them():
    generator, runs = np.random.default_rng(1), 60
    population, guide = sample(generator, 100_000), observed(*sample(generator, 300))
    broken, thresholds = {"certified": 0, "as seen": 0, "unknown": 0, "taken as absent": 0}, []
    for _ in range(runs):
        chances, present = sample(generator, 1_000)
        # Whoever labels these is unsure of half the findings that the model overlooks.
        is_hidden = present & (chances <= CUTS) & (generator.random(present.shape) < 0.5)
        seen = observed(chances, present)
        policy = fit_policy(asking(*TARGETS), guide, seen)
        grid = np.linspace(0.01, 0.5, 50)
        found = {
            "certified": policy.threshold,
            "as seen": max(t for t in grid if (rates(chances, present, t) <= 0.1).all()),
        }
        for name, mark in (("unknown", UNKNOWN), ("taken as absent", ABSENT)):
            partly = observed(chances, np.where(is_hidden, mark, present))
            found[name] = search_for(policy, guide, partly, SCORE).loosest(TARGETS, 0.2)
        thresholds.append(policy.threshold or 0)
        for name, threshold in found.items():
            broken[name] += bool(threshold and (rates(*population, threshold) > 0.1).any())
    allowed = binom.ppf(0.99, runs, 0.2)
    assert max(broken["certified"], broken["unknown"]) <= allowed
    assert min(broken["as seen"], broken["taken as absent"]) > allowed
    assert rates(*population, np.median(thresholds)).max() > 0.07


def test_an_unknown_finding_spoils_only_the_limits_that_it_could_break():
    generator = np.random.default_rng(2)
    guide, (chances, present) = observed(*sample(generator, 300)), sample(generator, 1_000)
    whole = observed(chances, present)
    partly = observed(chances, np.where([False, True, False], UNKNOWN, present))
    on_rust = [fit_policy(asking(TARGETS[0]), guide, seen).threshold for seen in (whole, partly)]
    assert on_rust[0] == on_rust[1] > 0
    on_all = asking(Target(kind="error", max=0.2))
    assert fit_policy(on_all, guide, whole).certified
    assert "1,000 have an unknown finding" in fit_policy(on_all, guide, partly).shortfall


def test_a_finding_can_always_be_referred():
    chances, present = sample(np.random.default_rng(3), 500)
    seen = observed(chances, present)
    policy = fit_policy(asking(TARGETS[0], always_refer=("moss", "crack")), seen, seen)
    by_class = seen.decide(policy).reasons["class_always_referred"]
    assert np.array_equal(by_class, (chances > CUTS)[:, 1:].any(axis=1))


def test_what_needs_one_class_an_image_is_refused_with_its_cause(tmp_path):
    model, plain = load(findings_bundle(tmp_path / "m").folder), asking(*TARGETS)
    calibration = TaskCalibration(flags=(CLASS_TARGET, "--always-refer"))
    plain.check(model, calibration)
    mixed = plain.guarantee.model_copy(update={"prevalence": {"rust": 0.1}})
    for request, cause in (
        (asking(Target(kind="false_negative", label="rust", max=0.1)), "with --max-missed"),
        (replace(plain, guarantee=mixed), "exactly one class"),
        (replace(plain, set_coverage=0.9), "one true class"),
    ):
        with pytest.raises(OptionError, match=cause):
            request.check(model, calibration)
