import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mapie.metrics.uncertainty import auarc
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from demur.core.stats import Tally, judge
from demur.core.stats.ranking import Ranking
from demur.tasks.classification import Classification, softmax
from demur.tasks.task import summarise
from demur_training.calibration.observations import Observations
from demur_training.calibration.promises import judge_promise
from demur_training.reports.selection import compare_scores, mobiny_curves
from demur_training.tasks.classification.figures import (
    add_noise,
    reliability,
    score_profiles,
    screening_figures,
)
from demur_training.tasks.classification.gains import gains
from demur_training.tasks.classification.report import gain_verdict
from tests.support.toy import toy_policy

tied = st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=2, max_size=6)


@pytest.fixture(scope="module")
def seen():
    generator = np.random.default_rng(0)
    labels = generator.integers(4, size=1_500)
    logits = 2 * np.eye(4)[labels][:, None] + generator.normal(size=(1_500, 1, 4))
    draws = softmax(logits + generator.normal(size=(1_500, 10, 4)) / 2)
    task = Classification(tuple("abcd"))
    return Observations(task, labels, summarise(task, draws))


@given(tied)
def test_with_ties_aurc_is_the_mean_over_every_order(pairs):
    scores, wrong = (np.array(column) for column in zip(*pairs, strict=True))
    areas = [
        np.mean(np.cumsum(wrong[list(order)]) / np.arange(1, len(pairs) + 1))
        for order in itertools.permutations(range(len(pairs)))
        if (np.diff(scores[list(order)]) >= 0).all()
    ]
    assert Ranking(scores.astype(float), wrong).curve().aurc() == pytest.approx(np.mean(areas))


@pytest.mark.parametrize("score", ["predictive_entropy", "variation_ratio"])
def test_auroc_and_augrc_agree_with_scikit_learn(seen, score):
    curve, error = Ranking(seen.summary.scores[score], seen.wrong).curve(), seen.wrong.mean()
    auroc = metrics.roc_auc_score(seen.wrong, seen.summary.scores[score])
    assert curve.auroc() == pytest.approx(auroc)
    assert curve.augrc() == pytest.approx((1 - auroc) * error * (1 - error) + error**2 / 2)


def test_aurc_agrees_with_mapie(seen):
    scores = seen.summary.scores["sigma_model"]
    expected = 1 - auarc((~seen.wrong).astype(int), -scores)
    assert Ranking(scores, seen.wrong).curve().aurc() == pytest.approx(expected, abs=1e-4)


def test_bootstrap_intervals_agree_with_scipy(seen):
    scores = seen.summary.scores["least_confidence"]
    rankings = {
        "good": Ranking(scores, seen.wrong),
        "softmax": Ranking(-scores, seen.wrong),
        "same": Ranking(-scores, seen.wrong),
    }
    found = compare_scores(rankings, np.arange(len(seen)))
    expected = stats.bootstrap(
        (seen.wrong, scores),
        metrics.roc_auc_score,
        paired=True,
        n_resamples=300,
        method="percentile",
        rng=0,
    ).confidence_interval
    assert (found["good"].auroc.low, found["good"].auroc.high) == pytest.approx(expected, abs=0.008)
    assert [each.beats_baseline for each in found.values()] == [True, False, False]


def test_reliability_agrees_with_scikit_learn(seen):
    found, mean = reliability(seen), seen.summary.mean
    accuracy, confidence = calibration_curve(~seen.wrong, mean.max(axis=1), n_bins=15)
    counts = np.histogram(mean.max(axis=1), np.linspace(0, 1, 16))[0]
    assert found.accuracy == pytest.approx(accuracy)
    assert found.ece == pytest.approx(
        np.average(abs(accuracy - confidence), None, counts[counts > 0])
    )
    assert found.calibration_mse == pytest.approx(metrics.mean_squared_error(accuracy, confidence))
    assert found.nll == pytest.approx(metrics.log_loss(seen.labels, mean))
    assert found.brier == pytest.approx(metrics.brier_score_loss(seen.labels, mean))


def test_mobinys_curves_agree_with_scikit_learn(seen):
    scores = seen.summary.scores["variation_ratio"]
    curves = mobiny_curves(Ranking(scores, seen.wrong).curve())
    for index in (0, 17, 40):
        uncertain = scores > curves.thresholds[index]
        assert curves.r_cc[index] == pytest.approx(metrics.precision_score(~seen.wrong, ~uncertain))
        assert curves.r_iu[index] == pytest.approx(metrics.recall_score(seen.wrong, uncertain))
        assert curves.ua[index] == pytest.approx(metrics.accuracy_score(seen.wrong, uncertain))


def test_profiles_agree_with_scipy(seen):
    scores, profile = (
        seen.summary.scores["sigma_pred"],
        score_profiles(seen, ["sigma_pred"])["sigma_pred"],
    )
    assert profile.wrong.iqr == pytest.approx(stats.iqr(scores[seen.wrong]))
    assert profile.mean_by_class["c"] == pytest.approx(scores[seen.labels == 2].mean())


@pytest.mark.parametrize(
    ("failures", "trials", "status"),
    [
        (5, 1000, "kept"),
        (0, 3, "undecided"),
        (20, 1000, "undecided"),
        (40, 1000, "broken"),
        (0, 0, "undecided"),
    ],
)
def test_a_promise_is_kept_or_broken_only_beyond_chance(failures, trials, status):
    found = judge_promise("", 0.02, np.arange(trials) < failures, np.ones(trials, bool), promises=1)
    assert found.status == status == judge(Tally(failures, trials), 0.02).status


def test_draws_gain_over_a_worse_pass_and_nothing_over_themselves(seen):
    noisy = seen.summary.mean * np.random.default_rng(1).lognormal(0, 1.5, seen.summary.mean.shape)
    one_draw = (noisy / noisy.sum(axis=1, keepdims=True))[:, None]
    plain = Observations(seen.task, seen.labels, summarise(seen.task, one_draw))
    found = gains(seen, plain, "least_confidence", np.arange(len(seen)))
    differences = seen.wrong.astype(float) - plain.wrong
    # The ends of an interval from 200 resamples vary by about 0.0025 here.
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert (found["error"].difference.low, found["error"].difference.high) == pytest.approx(
        expected, abs=0.008
    )
    assert found["NLL"].plain == pytest.approx(metrics.log_loss(seen.labels, one_draw[:, 0]))
    assert "beyond chance, in error, AURC" in gain_verdict(found)
    assert "earn nothing" in gain_verdict(
        gains(seen, seen, "least_confidence", np.arange(len(seen)))
    )


def test_the_screening_figures_agree_with_scikit_learn():
    generator = np.random.default_rng(0)
    labels = (generator.random(800) < 0.3).astype(int)
    logits = 1.5 * np.eye(2)[labels][:, None] + generator.normal(size=(800, 1, 2)).round(1)
    task = Classification(("well", "ill"))
    seen = Observations(task, labels, summarise(task, softmax(logits)))
    found = screening_figures(toy_policy(0.55), seen)
    chance, doubt = seen.summary.mean[:, 1], seen.summary.scores["predictive_entropy"]
    for figures, rows in (
        (found.without_referral, doubt >= 0),
        (found.with_referral, doubt <= 0.55),
    ):
        precision, recall, *_ = metrics.precision_recall_fscore_support(
            labels[rows], seen.summary.predicted[rows]
        )
        assert [rate.value for rate in figures.rates.values()] == pytest.approx(
            [*recall[::-1], *precision[::-1]]
        )
        assert figures.roc.auc == pytest.approx(metrics.roc_auc_score(labels[rows], chance[rows]))
        area = np.trapezoid(figures.roc.sensitivity, figures.roc.false_positive_rate)
        assert area == pytest.approx(figures.roc.auc, abs=0.002)
    curve = found.by_share_referred
    rest = np.argsort(doubt)[: round(800 * (1 - curve.referred[9]))]
    assert curve.accuracy[9] == pytest.approx(1 - seen.wrong[rest].mean())
    assert curve.auc[9] == pytest.approx(metrics.roc_auc_score(labels[rest], chance[rest]))


def test_added_noise_has_the_stated_variance():
    noisy = add_noise(np.full((200, 200), 128, np.uint8), 0.01, np.random.default_rng(0))
    assert (noisy / 255).var() == pytest.approx(0.01, rel=0.03)
