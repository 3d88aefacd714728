import numpy as np

from demur.core.assessment import Screening
from demur.core.decision import Looks, decide
from demur.tasks.classification import Classification
from tests.support.toy import CLASSES, toy_policy

TASK = Classification(CLASSES)


def reasons(policy, values, unfamiliarity=None):
    column, predicted = np.array(values)[:, None], np.arange(len(values))[:, None] % 3
    looks = Looks(column, column, predicted)
    flags = decide(policy, looks, unfamiliarity and np.array(unfamiliarity), TASK).reasons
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


def test_screening_answers_by_its_own_thresholds_and_refers_between_them():
    policy = toy_policy(1, screening=Screening(label="red", rule_out=0.1, rule_in=0.2))
    mean = np.array([[0.1, 0.3, 0.6], [0.2, 0.5, 0.3], [0.21, 0.79, 0], [np.nan] * 3])
    values = 1 - mean.max(axis=1, keepdims=True)
    looks = Looks(values, values, mean.argmax(axis=1)[:, None], mean)
    decision = decide(policy, looks, None, TASK)
    assert decision.referred.tolist() == [False, True, False, True]
    assert decision.reasons["inconclusive"][:3].tolist() == [False, True, False]
    assert decision.predicted[:3].tolist() == [2, 1, 0]

    # A class that is always referred is the one decided on, not the likeliest.
    cautious = policy.model_copy(update={"always_refer": ("red",)})
    assert decide(cautious, looks, None, TASK).referred[2]
