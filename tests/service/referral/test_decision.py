import numpy as np

from demur.referral.decision import Looks, decide
from tests.support.toy import CLASSES, toy_policy


def reasons(policy, values, unfamiliarity=None):
    column, predicted = np.array(values)[:, None], np.arange(len(values))[:, None] % 3
    looks = Looks(column, column, predicted)
    flags = decide(policy, looks, unfamiliarity and np.array(unfamiliarity), CLASSES).reasons
    return [[name for name in flags if flags[name][row]] for row in range(len(values))]


def test_only_a_score_strictly_above_the_threshold_refers():
    values = [0.5, np.nextafter(0.5, 1), np.nan]
    assert reasons(toy_policy(0.5), values) == [[], ["uncertain"], ["non_finite"]]


def test_every_reason_that_holds_is_given():
    policy = toy_policy(0.5, unfamiliar_above=2, always_refer=("green",))
    assert reasons(policy, [0, 1, 0], [2, 3, np.nan]) == [
        [],
        ["unfamiliar", "class_always_referred", "uncertain"],
        ["non_finite"],
    ]


def test_an_uncertified_policy_refers_even_the_surest():
    assert reasons(toy_policy(None), [0.0]) == [["uncertified"]]
