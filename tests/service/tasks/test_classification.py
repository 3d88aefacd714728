import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special, stats

from demur.core.policy import SIX_SCORES, STOPPABLE
from demur.tasks.classification import Classification, softmax
from demur.tasks.classification.scores import SCORES
from demur.tasks.task import summarise

shapes = st.tuples(st.integers(2, 12), st.integers(2, 6))
# Whole numbers make ties, and the large ones make exact zeros.
logits = st.one_of(st.floats(-30, 30), st.sampled_from([0.0, 1.0, -1000.0]))
draw_sets = arrays(np.float64, shapes, elements=logits).map(lambda x: special.softmax(x, axis=1))


def task_for(draws):
    return Classification(tuple(map(str, range(draws.shape[-1]))))


def summary_of(draws):
    return summarise(task_for(draws), draws)


def scores(draws):
    return {name: values[0] for name, values in summary_of(np.array([draws])).scores.items()}


def test_values_worked_out_by_hand():
    # Means 0.5, 0.3, 0.2; deviations 0.3, 0.2, 0.1.
    total = 0.5 * math.log(2) + 0.3 * math.log(10 / 3) + 0.2 * math.log(5)
    first = 0.8 * math.log(1.25) + 0.2 * math.log(10)
    assert scores([[0.8, 0.1, 0.1], [0.2, 0.5, 0.3]]) == pytest.approx(
        {
            "sigma_pred": 0.3,
            "sigma_squared": 0.14 / 3,
            "sigma_model": 0.2,
            "variation_ratio": 0.5,
            "predictive_entropy": total,
            "mutual_information": (total - first) / 2,
            "least_confidence": 0.5,
        }
    )


def test_the_most_frequent_vote_need_not_be_the_prediction():
    draws = [[0.49, 0.51], [0.49, 0.51], [1.0, 0.0]]
    assert summary_of(np.array([draws])).predicted == [0]
    assert scores(draws)["variation_ratio"] == pytest.approx(1 / 3)


@given(draw_sets)
def test_agrees_with_scipy(draws):
    mean = draws.mean(axis=0)
    sd = np.array([math.dist(column, [column.mean()] * len(column)) for column in draws.T])
    sd /= math.sqrt(len(draws))
    assert scores(draws) == pytest.approx(
        {
            "sigma_pred": sd[mean.argmax()],
            "sigma_squared": (sd**2).mean(),
            "sigma_model": sd.mean(),
            "variation_ratio": 1 - stats.mode(draws.argmax(axis=1)).count / len(draws),
            "predictive_entropy": stats.entropy(mean),
            "mutual_information": np.mean([stats.entropy(draw, mean) for draw in draws]),
            "least_confidence": 1 - mean.max(),
        },
        abs=1e-9,
    )


@given(draw_sets)
def test_bounds(draws):
    found, classes = scores(draws), draws.shape[1]
    assert 0 <= found["mutual_information"] <= found["predictive_entropy"]
    assert found["predictive_entropy"] <= math.log(classes) + 1e-12
    assert 0 <= found["variation_ratio"] <= 1 - 1 / classes + 1e-12
    assert 0 <= found["sigma_pred"] <= 0.5 + 1e-12
    assert found["sigma_model"] ** 2 <= found["sigma_squared"] + 1e-12


@given(draw_sets)
def test_identical_draws_have_no_spread(draws):
    found = scores(np.tile(draws[0], (7, 1)))
    spread = set(SCORES) - {"predictive_entropy", "least_confidence"}
    assert [found[name] for name in spread] == pytest.approx([0] * 5, abs=1e-12)


def test_one_hot_draws():
    assert set(scores([[0.0, 1.0, 0.0]] * 4).values()) == {0}
    split = scores(np.eye(4))
    assert split["mutual_information"] == split["predictive_entropy"] == pytest.approx(math.log(4))
    assert split["variation_ratio"] == 0.75


def test_a_non_finite_image_spoils_only_itself():
    draws = softmax(np.array([[[0, 1], [np.inf, 0]], [[0, 1], [1, 0]]], dtype=np.float32))
    for values in summary_of(draws).scores.values():
        assert np.isfinite(values).tolist() == [False, True]


@given(draw_sets, st.integers(1, 11))
def test_chunks_add_up_to_the_whole(draws, size):
    totals = task_for(draws).totals(1)
    for start in range(0, len(draws), size):
        totals.add(np.arange(1), draws[None, start : start + size])
    found, expected = totals.summary().scores, scores(draws)
    # Rounding may break a tie for the predicted class the other way.
    for name in set(SCORES) - {"sigma_pred"}:
        assert found[name][0] == pytest.approx(expected[name], abs=1e-12)


def test_the_stored_names_are_those_of_the_scores():
    assert tuple(SCORES) == (*SIX_SCORES, "least_confidence")
    assert tuple(name for name, score in SCORES.items() if score.influence) == STOPPABLE
