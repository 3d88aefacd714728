"""Prediction sets: against MAPIE, by simulation, and from the command to every reply."""

import csv
import io
import json

import numpy as np
import pytest
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

from demur.bundles import THRESHOLDS, Bundle
from demur.core.errors import BundleError
from demur.core.policy import Budget, PredictionSets
from demur.core.stats import conformal_floor, fewest_for_floor
from demur.tasks.classification.prediction_sets import named_set, set_members
from demur_training.calibration.prediction_sets import fit_sets
from tests.support.data import demur, write_colours
from tests.support.simulated_sets import CLASSES, covered, sample
from tests.support.toy import toy_policy

POLICY = toy_policy()
MOSTLY_HARD = (0.4 / 3, 0.4 / 4.5, 0.4 / 4.5, 0.4 / 4.5, 0.6)


class Given(ClassifierMixin, BaseEstimator):
    """Its input is its probabilities."""

    def fit(self, probabilities, labels):
        self.classes_ = np.arange(len(CLASSES))
        return self

    def predict_proba(self, probabilities):
        return np.asarray(probabilities)

    def predict(self, probabilities):
        return np.argmax(probabilities, axis=1)


def mapie_sets(seen, new, coverage):
    model = SplitConformalClassifier(Given().fit(None, None), coverage, conformity_score="lac")
    model.conformalize(seen.summary.mean, seen.labels)
    return model.predict_set(new.summary.mean)[1][:, :, 0]


@pytest.mark.parametrize(("images", "coverage"), [(50, 0.7), (333, 0.9), (1_000, 0.99)])
def test_a_set_is_mapies_with_the_prediction_added(images, coverage):
    generator = np.random.default_rng(images)
    seen, new = sample(generator, images), sample(generator, 2_000)
    expected = mapie_sets(seen, new, coverage)
    assert expected.any(axis=1).all() == (coverage > 0.7)
    expected[np.arange(len(new)), new.summary.predicted] = True
    sets = fit_sets(POLICY, seen, coverage, per_class=False)
    assert (set_members(sets, new.summary.mean, new.summary.predicted) == expected).all()


@pytest.mark.filterwarnings("ignore:.*(labels|classes):UserWarning")
def test_each_class_gets_the_floor_that_mapie_fits_on_it_alone():
    generator = np.random.default_rng(0)
    seen, new = sample(generator, 1_000), sample(generator, 2_000)
    sets = fit_sets(POLICY, seen, 0.9, per_class=True)
    for number, floor in enumerate(sets.floors):
        expected = mapie_sets(seen.take(seen.labels == number), new, 0.9)[:, number]
        assert ((new.summary.mean[:, number] >= floor) == expected).all()


def mean_coverage(fit, images, runs, new):
    """Over many calibrations: the share covered of all the new images, and of the hard class."""
    generator = np.random.default_rng(0)
    chance = np.mean([covered(fit(sample(generator, images)), new) for _ in range(runs)], axis=0)
    return chance.mean(), chance[new.labels == CLASSES.index("hard")].mean()


def test_coverage_holds_on_few_images_where_a_plain_quantile_falls_short():
    def plain_quantile(seen):
        of_truth = seen.summary.mean[np.arange(len(seen)), seen.labels]
        return PredictionSets(coverage=0.9, floors=[np.quantile(of_truth, 0.1)])

    new = sample(np.random.default_rng(1), 20_000)
    conformal, _ = mean_coverage(lambda seen: fit_sets(POLICY, seen, 0.9, False), 19, 400, new)
    # It would be 90% exactly, but for the prediction that every set also holds.
    assert 0.9 <= conformal < 0.92
    assert mean_coverage(plain_quantile, 19, 200, new)[0] < 0.88


def test_only_sets_for_each_class_cover_a_hard_class():
    new = sample(np.random.default_rng(1), 20_000)
    _, each = mean_coverage(lambda seen: fit_sets(POLICY, seen, 0.9, True), 1_000, 100, new)
    _, shared = mean_coverage(lambda seen: fit_sets(POLICY, seen, 0.9, False), 1_000, 20, new)
    assert 0.89 < each < 0.92
    assert shared < 0.7


def test_coverage_is_for_the_mix_of_classes_that_the_policy_names():
    budget = Budget(max_referred=0.1, confidence=0.95, prevalence={"hard": 0.6})
    policy = toy_policy(rule="budget", guarantee=None, budget=budget)
    new = sample(np.random.default_rng(1), 20_000, MOSTLY_HARD)
    mixed, _ = mean_coverage(lambda seen: fit_sets(policy, seen, 0.9, False), 1_000, 100, new)
    plain, _ = mean_coverage(lambda seen: fit_sets(POLICY, seen, 0.9, False), 1_000, 20, new)
    assert 0.89 < mixed < 0.92
    assert plain < 0.8


def test_too_few_images_or_no_numbers_rule_nothing_out(capsys):
    assert fewest_for_floor(0.9) == 9
    assert [conformal_floor(np.full(count, 0.5), 0.9) for count in (0, 8, 9)] == [0, 0, 0.5]
    seen = sample(np.random.default_rng(0), 100)
    sets = fit_sets(POLICY, seen.take(seen.labels != 4), 0.8, per_class=True)
    assert "are in every set: hard." in capsys.readouterr().err
    seen.summary.mean[0] = np.nan
    first, *others = (
        named_set(sets, mean, predicted, CLASSES)
        for mean, predicted in zip(seen.summary.mean, seen.summary.predicted, strict=True)
    )
    assert first == CLASSES
    assert all("hard" in names for names in others)
    assert [names[0] for names in others] == [CLASSES[k] for k in seen.summary.predicted[1:]]


def test_the_command_adds_sets_that_replies_and_the_report_agree_on(store, tmp_path, capsys):
    bundle, options = store / "colours", ("--rule", "budget", "--max-referred", "30%")
    old = write_colours(tmp_path / "old", 240, blur=90)
    new = write_colours(tmp_path / "new", 60, seed=1, blur=90)
    assert "goes with" in demur("calibrate", bundle, old, *options, "--set-per-class")
    options += ("--set-coverage", "95%")
    assert "--fast does not go" in demur("calibrate", bundle, old, *options, "--fast")
    assert demur("calibrate", bundle, old, *options, "--set-per-class", "--default") is None
    assert "For referred images alone" in capsys.readouterr().out

    assert demur("predict", new, "--model", bundle, "--format", "csv") is None
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert {row["prediction_set"].count(";") for row in rows} >= {0, 1}
    held = [row["file"].split("/")[-2] in row["prediction_set"] for row in rows]
    assert demur("evaluate", bundle, new, "--out", tmp_path / "out", "--sweep-images", 0) is None
    measured = json.loads((tmp_path / "out/metrics.json").read_text())["policies"]
    figures = measured["budget-30"]["sets"]["by_decision"]
    assert figures["all"]["coverage"]["value"] == pytest.approx(np.mean(held))
    assert figures["referred"]["mean_size"] > figures["accepted"]["mean_size"]
    assert measured["risk-2"]["sets"] is None
    assert "95% asked for, in each class" in (tmp_path / "out/report.html").read_text()

    stored = json.loads((bundle / THRESHOLDS).read_text())
    stored["policies"]["budget-30"]["sets"]["floors"].pop()
    (bundle / THRESHOLDS).write_text(json.dumps(stored))
    with pytest.raises(BundleError, match="prediction sets for other classes"):
        Bundle.open(bundle)
