"""The promises themselves, where the true risk is known.

At 95% confidence, 1,000 draws should break a promise 50 times at most on average; 73 is the
99.9th percentile of that.
"""

from dataclasses import replace

import numpy as np
import pytest
from mapie.risk_control import BinaryClassificationController, BinaryRisk
from scipy import stats

from demur.core.assessment import Guarantee, Target
from demur.core.policy import Budget
from demur.core.stats import binomial
from demur_training.calibration.requests import risk_request
from demur_training.calibration.risk import Search, last_passing, make_grid
from demur_training.calibration.rules import budget_threshold
from demur_training.calibration.sweep import Sweep
from demur_training.data.dealing import import_shares
from tests.support.simulated import MOST_ACCEPTABLE, imported_search, simulate
from tests.support.toy import toy_policy

DRAWS, MOST_BROKEN = 1_000, 73
SCORE = "predictive_entropy"
TWO_PERCENT = risk_request(0.02).guarantee


def sweep(seen):
    return Sweep.of(seen, toy_policy(None), SCORE)


def with_an_early_look(final):
    """Which accepts some images sooner, and gives one in twenty of them the other answer."""
    generator = np.random.default_rng(0)
    bounds = final.bounds + generator.normal(0.1, 0.1, final.bounds.shape)
    predicted = final.predicted ^ (generator.random(bounds.shape) < 0.05)
    return replace(
        final,
        bounds=np.hstack([bounds, final.bounds]),
        predicted=np.hstack([predicted, final.predicted]),
    )


def draws(guide=1_000, images=3_000, count=DRAWS, **world):
    for seed in range(count):
        generator = np.random.default_rng(seed)
        yield [sweep(simulate(generator, size, **world)) for size in (guide, images)]


def threshold(guarantee, guide, calibration):
    search = Search(guide, calibration, make_grid(guide.bounds))
    return search.loosest(guarantee.targets, 1 - guarantee.confidence)


def thresholds(guarantee, **world):
    return np.array([threshold(guarantee, *pair) or 0 for pair in draws(**world)])


@pytest.mark.parametrize("steps", [None, 50], ids=["distinct", "tied"])
def test_the_error_target_holds_and_is_not_timid(steps):
    true_risk = 0.06 * thresholds(TWO_PERCENT, slope=0.06, steps=steps) / 2
    assert (true_risk > 0.02).sum() <= MOST_BROKEN
    # The loosest threshold that a single test would pass on typical counts, chosen with hindsight.
    grid = np.linspace(0, 1, 200)
    best = grid[binomial.upper_bound(3_000 * 0.03 * grid**2, 3_000 * grid) <= 0.02].max()
    assert np.median(true_risk) > 0.85 * 0.03 * best


def test_the_plain_empirical_threshold_fails_the_same_test():
    broken = 0
    for _, calibration in draws(slope=0.06):
        grid = np.sort(calibration.seen.summary.scores[SCORE])
        errors, accepted = calibration.count(TWO_PERCENT.targets[0], grid)
        broken += 0.06 * grid[errors <= 0.02 * accepted][-1] / 2 > 0.02
    assert broken > 4 * MOST_BROKEN


def test_an_import_keeps_its_promise_and_accepts_most_of_what_it_could():
    (target,), found, empirical = TWO_PERCENT.targets, [], []
    for seed in range(400):
        search = imported_search(seed, 2_000, import_shares(2_000, classes=2))
        found.append(search.loosest([target], 0.05) or 0)
        errors, accepted = search.calibration.count(target, search.grid)
        empirical.append(search.grid[errors <= 0.02 * accepted][-1])
    broken, broken_empirically = np.greater([found, empirical], MOST_ACCEPTABLE).sum(axis=1)
    assert broken <= stats.binom.ppf(0.999, 400, 0.05) < broken_empirically / 4
    assert np.median(found) > 0.73


def test_it_holds_for_a_weak_model_where_testing_every_threshold_does_not():
    # Every threshold is a little past the target, so any that is certified breaks the promise.
    targets, broken, uncorrected = risk_request(0.2).guarantee.targets, 0, 0
    for guide, calibration in draws(100, 400, count=400, slope=0, floor=0.201):
        search = Search(guide, calibration, make_grid(guide.bounds))
        broken += search.loosest(targets, 0.05) is not None
        uncorrected += search.p_values(targets).min() <= 0.05
    assert broken <= stats.binom.ppf(0.999, 400, 0.05) < uncorrected / 2


@pytest.mark.parametrize(
    ("kind", "label"), [("error", None), ("error", "rare"), ("missed", "rare")]
)
@pytest.mark.parametrize("fast", [False, True])
def test_a_looser_target_never_refers_more(kind, label, fast):
    beside = [Target(kind="error", max=0.3)] if label else []
    world = {"slope": 0.2, "floor": 0.1, "rare": 0.5, "rare_slope": 0.2}
    rose = 0
    for guide, calibration in draws(100, 424, count=6, **world):
        if fast:
            guide, calibration = with_an_early_look(guide), with_an_early_look(calibration)
        search = Search(guide, calibration, make_grid(guide.bounds[:, -1]))
        found = [
            search.loosest([Target(kind=kind, label=label, max=rate), *beside], 0.05) or 0
            for rate in np.arange(0.1, 0.41, 0.02)
        ]
        assert found == sorted(found)
        rose += found[-1] > found[0]
    assert rose >= 4


def test_an_unlucky_early_test_does_not_end_the_search():
    risks = np.array([0.03, 0, 0.01, 0, 0.01, 0])
    assert last_passing(np.array([0.5, 0.001, 0.01, 0.011, 0.5, 0]), risks) == 2
    # What a passing test did not spend goes on to the next start.
    assert last_passing(np.array([0.03, 0.03, 0.039, 0.039, 0.049, 0.051]), risks) == 4


def test_the_confidence_holds_for_all_targets_together():
    # Each of the three is broken from about the same threshold, 0.6, which is the hard case.
    targets = (
        Target(kind="error", max=0.036),
        Target(kind="missed", label="rare", max=0.036),
        Target(kind="error", label="rare", max=0.113),
    )
    found = thresholds(Guarantee(confidence=0.95, targets=targets), rare=0.2, rare_slope=0.2)
    false_alarms, detected = 0.8 * 0.1 * found / 2, 0.2 * (1 - 0.2 * found / 2)
    broken = (0.8 * 0.1 + 0.2 * 0.2) * found / 2 > 0.036
    broken |= 0.2 * found**2 / 2 > 0.036
    broken |= false_alarms / (false_alarms + detected) > 0.113
    assert broken.sum() <= MOST_BROKEN
    assert np.median(found) > 0.35


def test_the_budget_holds_and_is_nearly_spent():
    budget = Budget(max_referred=0.1, confidence=0.95)
    referred = 1 - np.array([budget_threshold(budget, pair[1]) for pair in draws(1, 1_000)])
    assert (referred > 0.1).sum() <= MOST_BROKEN
    assert np.median(referred) > 0.08


@pytest.mark.parametrize("steps", [None, 20], ids=["distinct", "tied"])
@pytest.mark.filterwarnings("ignore:Fixed sequence testing requires")
def test_thresholds_agree_with_mapie(steps):
    """From one start the search is a fixed sequence. Accepted is positive, and so is right."""
    error_among_accepted = BinaryRisk(
        lambda right, _: right == 0, lambda _, accepted: accepted == 1, higher_is_better=False
    )
    agreed = 0
    for guide, calibration in draws(count=10, images=6_000, slope=0.05, steps=steps):
        grid = make_grid(guide.bounds)
        grid = grid[len(grid) // 4 :]
        seen = calibration.seen
        controller = BinaryClassificationController(
            lambda scores: np.column_stack([scores, 1 - scores]),
            risk=error_among_accepted,
            target_level=0.02,
            confidence_level=0.95,
            list_predict_params=1 - grid[::-1],
            best_predict_param_choice=error_among_accepted,
            fwer_method="fixed_sequence",
        )
        controller.calibrate(seen.summary.scores[SCORE][:, None], (~seen.wrong).astype(int))
        # MAPIE rounds n times the risk up, so float error can add a failure and stop it early.
        passed = len(controller.valid_predict_params)
        failures, trials = calibration.count(TWO_PERCENT.targets[0], grid)
        chances = Search(guide, calibration, grid).p_values(TWO_PERCENT.targets)
        found = grid[last_passing(chances, 0.05 * np.eye(len(grid))[0])]
        if found == pytest.approx(1 - np.min(controller.valid_predict_params)):
            agreed += 1
        else:
            k, n = failures[passed], trials[passed]
            assert found >= grid[passed]
            assert binomial.p_value(k, n, 0.02) <= 0.05 < binomial.p_value(k + 1, n, 0.02)
    assert agreed >= 5


@pytest.mark.parametrize(("hits", "trials"), [(0, 149), (3, 40), (40, 40), (120, 9_000)])
def test_bounds_agree_with_scipy(hits, trials):
    below, above = (stats.binomtest(hits, trials, 0.02, side) for side in ("less", "greater"))
    assert binomial.p_value(hits, trials, 0.02) == pytest.approx(below.pvalue)
    assert binomial.upper_bound(hits, trials) == pytest.approx(below.proportion_ci(0.95).high)
    assert binomial.lower_bound(hits, trials) == pytest.approx(above.proportion_ci(0.95).low)
