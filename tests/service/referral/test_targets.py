import numpy as np
import pytest
from sklearn.metrics import precision_score, recall_score

from demur.core.assessment import Target
from demur.core.decision import failures_and_trials
from demur.tasks.classification import Classification


def test_each_kind_of_target_counts_what_scikit_learn_does():
    generator = np.random.default_rng(0)
    answers, truths = generator.integers(3, size=(2, 500))
    accepted = generator.random(500) < 0.7

    def success(kind, label="b"):
        target, task = Target(kind=kind, label=label, max=0.1), Classification(tuple("abc"))
        failures, trials = failures_and_trials(
            target, task, accepted, task.is_wrong(answers, truths), answers, truths
        )
        return pytest.approx(1 - failures.sum() / trials.sum())

    is_b, called_b = truths[accepted] == 1, answers[accepted] == 1
    assert success("false_negative") == recall_score(is_b, called_b)
    assert success("false_positive") == recall_score(~is_b, ~called_b)
    assert success("error") == precision_score(is_b, called_b)
    assert success("error", None) == (answers == truths)[accepted].mean()
    assert success("missed") == recall_score(truths == 1, (answers == 1) | ~accepted)
