"""A short run of `benchmarks/comparisons.py`."""

import numpy as np

from demur.core.stats.status import compare_pairs
from tests.support.simulated_comparisons import Model, ever_found, one_look_rule


def test_equal_models_are_rarely_told_apart_although_a_plain_test_would():
    equal = 60, Model(), Model(), 1_500, 50
    assert max(map(len, ever_found(*equal).values())) <= 3
    assert max(map(len, ever_found(*equal, one_look_rule).values())) > 3


def test_real_differences_are_found_each_in_its_own_direction():
    cautious = Model(referred=0.25, wrongly_accepted=0.005)
    found = ever_found(10, Model(), cautious, 3_000, 500)
    assert [len(runs) for runs in found.values()] == [10, 0, 0, 10]


def test_open_cases_hide_no_loss_and_later_ones_undo_no_finding():
    wins, unknown = np.full(30, -1), np.ones(30, dtype=int)
    assert compare_pairs(wins, wins) == "better"
    assert compare_pairs(np.r_[-unknown, wins], np.r_[unknown, wins]) == "not settled"
    assert compare_pairs(np.r_[wins, -unknown], np.r_[wins, unknown]) == "better"
    turned = np.r_[wins, np.ones(200, dtype=int)]
    assert compare_pairs(turned, turned) == "worse"
