from collections import Counter, defaultdict

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from demur.core.retraining import Attempts
from demur.core.stats import p_value
from demur_training.data import Split
from demur_training.graphs.last_layer import LastLayer
from demur_training.make.retraining.verdicts import deal_verdicts
from demur_training.tasks import TASKS
from demur_training.tasks.classification import last_layer
from tests.support.verdicts import example


def examples(count, group=lambda _: None):
    labels = ("a", "b", "removed", None)
    return [
        example(str(n), labels[n % 4], kept_apart=n % 3 > 0, fair=n % 3 == 1, group=group(n))
        for n in range(count)
    ]


def test_only_the_fair_sample_certifies_and_no_case_ever_changes_its_job():
    dealt = deal_verdicts(examples(3_000), TASKS["classification"], ("a", "b"), learns=True)
    kinds = {(d.split, d.example.kept_apart, d.example.fair, bool(d.example.truth)) for d in dealt}
    assert kinds == {
        (Split.TRAINING, False, False, True),
        *((Split.VALIDATION, True, fair, True) for fair in (True, False)),
        *((Split.CALIBRATION, True, True, has_class) for has_class in (True, False)),
        (Split.TEST, True, True, True),
    }
    # Images of no class keep their share of the calibration images.
    certifying = Counter(d.example.truth for d in dealt if d.split == Split.CALIBRATION)
    assert certifying[None] / certifying.total() == pytest.approx(0.5, abs=0.03)
    earlier = deal_verdicts(examples(1_000), TASKS["classification"], ("a", "b"), learns=True)
    assert earlier == dealt[: len(earlier)]


def test_large_groups_are_shared_out_whole():
    splits = defaultdict(set)
    for each in deal_verdicts(
        examples(3_000, lambda n: f"patient {n // 30}"),
        TASKS["classification"],
        ("a", "b"),
        learns=True,
    ):
        splits[each.example.group].add(each.split)
    assert all(len(found) == 1 for found in splits.values())
    assert 35 < sum(found == {Split.TRAINING} for found in splits.values()) < 65


def test_retraining_until_it_certifies_rarely_certifies_a_false_promise():
    """Ten attempts, each with 300 more verdicts, on a model that is 2.1% wrong."""
    sizes = np.arange(1, 11) * 300
    errors = np.random.default_rng(0).binomial(300, 0.021, (2_000, 10)).cumsum(axis=1)
    chances = p_value(errors, sizes, 0.02)
    shares = [Attempts([1.0] * earlier, {}, list).risk_share("risk-2") for earlier in range(10)]
    shared, whole = ((chances <= 0.05 * np.array(part)).any(axis=1).mean() for part in (shares, 1))
    assert shared <= 0.05 < whole


def test_from_a_blank_layer_the_fit_is_scikit_learns_logistic_regression(monkeypatch):
    monkeypatch.setattr("demur_training.graphs.refitting.PULLS", (5.0,))
    generator = np.random.default_rng(0)
    labels = generator.integers(0, 3, 200)
    inputs = 7 + 3 * (generator.normal(size=(200, 4)) + np.eye(3, 4)[labels])
    blank = LastLayer("x", np.zeros((4, 2), np.float32), np.zeros(2, np.float32))
    layer = last_layer.fit_layer(blank, ("a", "b", "c"), (inputs, labels), (inputs, labels))
    centred = inputs - inputs.mean(axis=0)
    scaled = np.column_stack([centred / centred.std(), np.ones(200)])
    oracle = LogisticRegression(C=1 / 5, fit_intercept=False, tol=1e-8).fit(scaled, labels)
    logits = inputs @ layer.weights + layer.bias
    assert logits == pytest.approx(oracle.decision_function(scaled), abs=0.01)
