"""The promises about masks and numbers, on a population whose true risk is known.

A real bundle answers every image of the population once. Each calibration then draws its images
from those, with replacement. At 95% confidence, 500 calibrations should break a promise 25 times at
most on average; 41 is the 99.9th percentile of that.
"""

import numpy as np
import pytest
from mapie.conformity_scores import ResidualNormalisedScore
from mapie.regression import SplitConformalRegressor
from sklearn.linear_model import LinearRegression

import demur
from demur.core.costs import Prices
from demur.core.decision import Summary
from demur.images import encode_mask
from demur_training.calibration.observations import Collector, Observations
from demur_training.calibration.requests import Request, risk_request
from demur_training.calibration.rules import fit_policy, search_for
from demur_training.tasks.regression.intervals import deviations_off, fit_intervals
from tests.support.tasks import mask_bundle, number_bundle, square_mask

RUNS, MOST_BROKEN = 500, 41
POPULATION, GUIDE, CALIBRATION = 400, 100, 300


def answered(bundle, pixels, truths):
    model = demur.load(bundle.folder)
    collector = Collector(model.task)
    for step in model.sample(pixels):
        collector.add(step)
    return collector.observations(truths(collector.observations(None).summary))


@pytest.fixture(scope="module")
def masks(tmp_path_factory):
    """The fainter a square, the likelier it is that the true mask has only a part of it."""
    random, mask = np.random.default_rng(0), square_mask((32, 32))
    faintness = random.random(POPULATION)
    pixels = (mask * (200 - 65 * faintness[:, None, None])).astype(np.uint8)
    smaller = mask * (np.arange(32) < 12).astype(np.uint8)
    texts = np.array([encode_mask(mask), encode_mask(smaller)], dtype=object)
    truths = texts[(random.random(POPULATION) < 0.6 * faintness**2).astype(int)]
    bundle = mask_bundle(tmp_path_factory.mktemp("store") / "cells")
    return answered(bundle, pixels[..., None].repeat(3, axis=3), lambda _: truths)


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    """The true noise is half as large again as the model believes."""
    random = np.random.default_rng(1)
    colours = random.integers(0, [80, 1, 130], (POPULATION, 1, 1, 3)).astype(np.uint8)
    return answered(
        number_bundle(tmp_path_factory.mktemp("store") / "redness"),
        np.tile(colours, (1, 8, 8, 1)),
        lambda summary: random.normal(summary.predicted, 1.5 * summary.scores["total"]),
    )


def samples(population, *sizes):
    for seed in range(RUNS):
        random = np.random.default_rng(seed)
        yield [population.take(random.integers(POPULATION, size=size)) for size in sizes]


@pytest.mark.parametrize("task", ["masks", "numbers"])
def test_the_share_of_wrong_answers_is_kept_where_a_plain_threshold_breaks_it(task, request):
    population, asked = request.getfixturevalue(task), risk_request(0.1)
    policy = fit_policy(asked, population, population)
    scores, wrong = population.summary.scores[policy.score], population.wrong
    assert wrong.mean() > 0.15
    certified, plain = [], []
    for guide, seen in samples(population, GUIDE, CALIBRATION):
        search = search_for(policy, guide, seen, policy.score)
        certified.append(search.loosest(asked.targets, 0.05) or -1)
        failures, trials = search.calibration.count(asked.targets[0], search.grid)
        plain.append(search.grid[failures <= 0.1 * trials].max(initial=-1))

    def broken(thresholds):
        accepted = scores <= np.array(thresholds)[:, None]
        return ((accepted & wrong).sum(axis=1) > 0.1 * accepted.sum(axis=1)).sum()

    assert broken(certified) <= MOST_BROKEN < broken(plain)
    assert np.mean(np.array(certified) > 0) > 0.3


def test_intervals_cover_as_promised_where_the_models_own_do_not(numbers):
    off = deviations_off(numbers)
    covered = [
        (off <= fit_intervals(seen, 0.9).deviations).mean() for (seen,) in samples(numbers, 29)
    ]
    # With 29 images it is 27/30 on average, where their plain 90th percentile would give less.
    assert np.mean(covered) == pytest.approx(0.9, abs=0.008)
    plain = [(off <= np.quantile(deviations_off(s), 0.9)).mean() for (s,) in samples(numbers, 29)]
    assert np.mean(plain) < 0.89
    assert (off <= 1.645).mean() < 0.8


def test_intervals_are_mapies(numbers):
    values, deviations = numbers.summary.predicted, numbers.summary.scores["total"]
    inputs = np.column_stack([values, deviations])
    value, deviation = (LinearRegression().fit(inputs, each) for each in (values, deviations))
    score = ResidualNormalisedScore(deviation, prefit=True)
    oracle = SplitConformalRegressor(value, 0.9, conformity_score=score)
    bounds = oracle.conformalize(inputs, numbers.labels).predict_interval(inputs)[1]
    reach = fit_intervals(numbers, 0.9).deviations * deviations
    assert bounds[:, 1, 0] == pytest.approx(values + reach)


def test_too_few_images_or_usable_answers_give_no_interval(numbers, capsys):
    assert fit_intervals(numbers.take(np.arange(8)), 0.9) is None
    assert "need 9 images" in capsys.readouterr().err
    nothing = np.full(20, np.nan)
    seen = Observations(numbers.task, np.zeros(20), Summary(nothing, nothing, {"total": nothing}))
    assert fit_intervals(seen, 0.9) is None
    assert "no usable answer" in capsys.readouterr().err


@pytest.mark.parametrize("task", ["masks", "numbers"])
def test_a_bare_price_finds_the_cheapest_threshold(task, request):
    seen, prices = request.getfixturevalue(task), Prices(review=1, other=3)
    policy = fit_policy(Request("cost", prices=prices), seen, seen)
    scores = seen.summary.scores[policy.score]

    def cost(threshold):
        return np.where(scores > threshold, 1, 3 * seen.wrong).sum()

    assert cost(policy.threshold) == min(map(cost, scores)) < len(seen)
