"""The guard's statistics, against simulated images and an opponent."""

import numpy as np
import pytest

from demur.core.stats import p_value
from demur.monitor.guard.bound import most_wrong
from demur.monitor.guard.checks import loosest_certified
from demur.monitor.guard.course import Alarms, Course, Terms, steer
from tests.support.simulated_guard import LIMIT, calibrated, checks_of, guarded, usual_images

LIMITS, THRESHOLDS = np.array([LIMIT]), np.linspace(0.1, 1, 10).tolist()


def test_no_threshold_that_breaks_the_limit_is_certified_however_often_it_is_asked():
    """Every threshold is 2.1% wrong. One call looks at all the counts of checks so far."""
    generator, certified, by_one_test_a_look = np.random.default_rng(0), 0, 0
    for _ in range(300):
        scores, wrong = generator.random(2_000), generator.random(2_000) < 0.021
        certified += bool(loosest_certified(checks_of(scores, wrong), LIMITS, THRESHOLDS, 0.05))
        accepted = scores[:, None] <= THRESHOLDS
        counts = (flags.cumsum(0)[99::100] for flags in (accepted & wrong[:, None], accepted))
        by_one_test_a_look += (p_value(*counts, LIMIT) <= 0.05).any()
    assert certified <= 15 < by_one_test_a_look


def test_errors_that_wait_certify_nothing_and_a_queue_at_the_end_costs_nothing():
    generator = np.random.default_rng(0)
    scores, wrong = generator.random(2_000), generator.random(2_000) < 0.04
    assert loosest_certified(checks_of(scores, wrong, ~wrong), LIMITS, THRESHOLDS, 0.05) is None
    flawless = checks_of(scores, np.zeros(2_000, dtype=bool), np.arange(2_000) < 600)
    assert loosest_certified(flawless, LIMITS, THRESHOLDS, 0.05) == 1


def against_an_opponent(generator, errs, lag):
    """Yield, after each 100 answers, the true count of wrong ones and what the audits show.

    The opponent knows the audit rate and every verdict, and picks which answers are wrong.
    """
    course, terms = Course(), Terms(LIMITS, 0.05, [1.0])
    rates, wrong, lottery = np.zeros(6_000), np.zeros(6_000, dtype=bool), generator.random(6_000)
    for now in range(100, 6_001, 100):
        rate = max(0.02, course.least_audit_rate)
        rates[now - 100 : now] = rate
        audited = lottery[:now] < rates[:now]
        found = int((audited & wrong[:now]).sum())
        wrong[now - 100 : now] = generator.random(100) < errs(rate, found)
        rows = np.flatnonzero(audited)
        checks = checks_of(
            np.zeros(len(rows)), wrong[rows], rows < now - lag, rows + 1.0, rates[rows]
        )
        yield now, wrong[:now].sum(), checks
        course = steer(course, checks, terms, Alarms(), now)
        if course.is_held:
            return


@pytest.mark.parametrize(
    ("errs", "lag"),
    [
        (lambda rate, found: 0.3 * (rate == 0.02), 0),
        (lambda rate, found: 0.3 * (rate == 0.02 and not found), 0),
        (lambda rate, found: 0.9, 1_000),
    ],
    ids=["while audits are few", "until it is found", "before verdicts come"],
)
def test_the_bound_holds_at_all_times_against_an_opponent(errs, lag):
    generator, runs, exceeded, exceeded_plain_estimate = np.random.default_rng(0), 60, 0, 0
    for _ in range(runs):
        over = []
        for answers, wrong, checks in against_an_opponent(generator, errs, lag):
            found = checks.fails_if_accepted[:, 0]
            rates, counts = np.unique(
                checks.chance[found | ~checks.can_confirm], return_counts=True
            )
            bound = most_wrong(answers, 0.02, dict(zip(rates, counts, strict=True)))
            # The wrong way: weigh each error that was found, and add two standard errors.
            weights = 1 / checks.chance[found]
            over.append((wrong > bound, wrong > weights.sum() + 2 * np.sqrt((weights**2).sum())))
        by_bound, by_estimate = np.any(over, axis=0)
        exceeded += by_bound
        exceeded_plain_estimate += by_estimate
    assert exceeded <= 0.05 * runs
    assert exceeded_plain_estimate > 0.3 * runs


@pytest.mark.parametrize("more_errors", [0, 0.093])
def test_it_costs_little_while_all_is_well_and_holds_soon_if_not(more_errors):
    beyond, extra_looks = [], []
    for seed in range(5):
        generator = np.random.default_rng(seed)
        stored, evidence = calibrated(generator)
        scores, chances = usual_images(generator, 8_000)
        wrong = generator.random(8_000) < chances + more_errors * (np.arange(8_000) >= 3_000)
        run = guarded(generator, scores, wrong, stored, evidence)
        assert run.held[-1] == bool(more_errors)
        beyond.append((run.alone * (wrong - LIMIT))[3_000:].sum())
        extra_looks.append((run.seen & (scores <= stored))[3_000:].mean() - 0.02 * 0.83)
    assert np.median(beyond) < 250
    assert more_errors or np.median(extra_looks) < 0.015


@pytest.mark.parametrize(("checks", "holds"), [(400, False), (500, True)])
def test_unanswered_audits_hold_it_also_when_every_image_is_audited(checks, holds):
    unanswered = checks_of(np.zeros(checks), np.zeros(checks, dtype=bool), answered=False)
    course = steer(Course(), unanswered, Terms(LIMITS, 0.05, [1.0]), Alarms([0], True), checks)
    assert course.is_held == holds
