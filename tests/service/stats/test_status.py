import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from demur.core.stats import Tally, judge
from tests.support.simulated_audits import boundary, chance_shown, one_look_rule, sequence_rule

AUDITS = 3_000


@pytest.mark.parametrize(("wrong", "rate"), [("broken", 0.02), ("kept", 0.020001)])
def test_looking_after_every_audit_rarely_shows_a_wrong_status(wrong, rate):
    def chance(rule):
        return chance_shown(wrong, boundary(rule, wrong, 0.02, AUDITS), rate, AUDITS)[-1]

    assert 0.02 < chance(sequence_rule) <= 0.05 < chance(one_look_rule)


def test_the_upper_bound_is_where_the_integrated_likelihood_ratio_is_twenty():
    failures, trials = 7, 900
    high = judge(Tally(failures, trials), 0.02).high

    def weighted_likelihood(ratio):
        odds = ratio * high / (1 - high)
        return stats.beta.pdf(ratio, 1, 2) * stats.binom.pmf(failures, trials, odds / (1 + odds))

    mixed = integrate.quad(weighted_likelihood, 0, 1)[0]
    assert mixed / stats.binom.pmf(failures, trials, high) == pytest.approx(20, rel=0.01)


@pytest.mark.parametrize(
    ("tally", "promises", "status"),
    [
        (Tally(0, 0), 1, "undecided"),
        (Tally(0, 3), 1, "undecided"),
        (Tally(1, 1), 1, "undecided"),
        (Tally(0, 196), 1, "undecided"),
        (Tally(0, 197), 1, "kept"),
        (Tally(0, 197), 2, "undecided"),
        (Tally(0, 197, may_fail=1), 1, "undecided"),
        (Tally(10, 100), 1, "broken"),
        (Tally(10, 100, may_pass=900), 1, "undecided"),
        (Tally(10**7, 10**9), 1, "kept"),
    ],
)
def test_known_cases(tally, promises, status):
    assert judge(tally, 0.02, promises).status == status


@given(st.integers(0, 40), st.integers(0, 2_000), st.integers(0, 40), st.integers(0, 200))
def test_no_order_of_answering_narrows_the_bounds(wrong, right, unseen_wrong, unseen_right):
    unseen = unseen_wrong + unseen_right
    partly = judge(Tally(wrong, wrong + right, unseen, unseen), 0.02)
    wholly = judge(Tally(wrong + unseen_wrong, wrong + right + unseen), 0.02)
    assert partly.low <= wholly.low < wholly.high <= partly.high


def test_a_long_good_past_does_not_hide_a_bad_present():
    def status(recent_failures):
        recent = Tally(recent_failures, 3_000)
        return judge(Tally(200 + recent_failures, 43_000), 0.02, recent=recent).status

    assert [status(failures) for failures in (60, 100, 150)] == ["kept", "undecided", "broken"]


def test_a_sliding_period_rarely_shows_a_wrong_status():
    """At exactly the promised rate, with a look at the latest 600 audits after every 300."""
    runs = np.random.default_rng(0).binomial(300, 0.02, (30, 20))
    right = wrong = 0
    for steps in runs.tolist():
        shown, shown_by_period = set(), set()
        for end in range(2, len(steps) + 1):
            recent = Tally(sum(steps[end - 2 : end]), 600)
            shown.add(judge(Tally(sum(steps[:end]), 300 * end), 0.02, recent=recent).status)
            shown_by_period.add(one_look_rule(recent.failures, recent.trials, 0.02))
        right, wrong = right + ("broken" in shown), wrong + ("broken" in shown_by_period)
    assert right <= 1 < 5 < wrong
