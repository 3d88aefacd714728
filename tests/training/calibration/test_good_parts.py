"""The splits and promises of a model that learns from good parts alone."""

from dataclasses import replace

import numpy as np
import pytest

from demur.core.errors import DataError
from demur_training.calibration.good_parts import naming_the_mix
from demur_training.calibration.requests import risk_request
from demur_training.data import Split
from demur_training.data.dealing import independent
from demur_training.data.good_parts import deal_good_parts, merging_defects
from tests.support.simulated_line import USUAL, Line, dataset_of

RUNS = 40
# A method that breaks 5% of its promises breaks more than this in under one test of a hundred.
BY_CHANCE = 6 / RUNS


def test_every_defect_chooses_or_certifies():
    labels = np.repeat([0, 1], [1_000, 60])
    data = deal_good_parts(dataset_of(labels, np.random.default_rng(0)), seed=0)
    assert np.bincount(data.splits[labels == 1]).tolist() == [0, 12, 48]
    assert np.bincount(data.splits[labels == 0]).tolist() == [500, 150, 350]


def test_a_group_with_a_defect_never_trains_and_certifies_no_more_often_than_another():
    generator, clusters = np.random.default_rng(0), np.repeat(np.arange(2_000), 4)
    labels = (clusters < 1_000) & (np.arange(len(clusters)) % 4 == 0)
    dataset = dataset_of(labels, generator, clusters, given=Split.TRAINING)
    splits = deal_good_parts(dataset, seed=0).splits
    assert (splits.reshape(-1, 4) == splits[::4, None]).all()
    assert set(splits[clusters < 1_000]) == {Split.VALIDATION, Split.CALIBRATION}
    counted = independent(dataset, np.arange(len(labels)))
    good_of_bad_groups = counted[~labels[counted] & (clusters[counted] < 1_000)]
    assert np.mean(splits[good_of_bad_groups] == Split.CALIBRATION) == pytest.approx(0.35, abs=0.04)


def test_a_study_certifies_as_often_with_one_defective_image_as_with_four():
    studies = np.repeat(np.arange(1_500), 4)
    labels = (studies < 500) | ((studies < 1_000) & (np.arange(len(studies)) % 4 == 3))
    dataset = dataset_of(labels, np.random.default_rng(0), studies)
    source = replace(dataset.source, studies=[f"part {number}" for number in studies])
    source = merging_defects(source, source.classes)
    certifies = deal_good_parts(replace(dataset, source=source), 0).splits == Split.CALIBRATION
    assert certifies.reshape(3, -1).mean(axis=1) == pytest.approx([0.8, 0.8, 0.35], abs=0.04)


def test_data_whose_every_group_has_a_defect():
    dataset = dataset_of([0, 0, 0, 1] * 30, np.random.default_rng(0), np.repeat(np.arange(30), 4))
    with pytest.raises(DataError, match="No 'good' image is left to learn from: the data has 0"):
        deal_good_parts(dataset, seed=0)


def test_the_limit_on_escapes_holds_with_sixty_defects():
    line = Line(good=1_000, defects=60)
    broken, certified, rates = line.share_broken(USUAL["escapes-10"], "escapes", 0.1, RUNS)
    assert broken <= BY_CHANCE
    assert certified > 0.9
    assert np.median([each["good referred"] for each in rates]) < 0.25


def test_the_budget_holds_without_a_defect_and_nothing_else_is_promised():
    line = Line(good=600, defects=0)
    broken, certified, rates = line.share_broken(USUAL["budget-10"], "good referred", 0.1, RUNS)
    assert broken <= BY_CHANCE
    assert certified > 0.9
    assert np.median([each["good referred"] for each in rates]) > 0.05
    assert not line.calibrate(USUAL["escapes-20"], 0)[0].certified
    with pytest.raises(DataError, match="cannot limit the error"):
        line.calibrate(risk_request(0.02), 0)
    # Good parts alone would certify a limit that says nothing of the defects.
    assert line.calibrate(risk_request(0.02), 0, names_the_mix=False)[0].certified


def test_the_surplus_of_defects_that_certify_falsifies_no_limit_on_error():
    # Defects are always right, so more of them hide the good parts that are taken for defects.
    line, request = Line(good=1_000, defects=1_000, gap=12, look_alikes=0.14), risk_request(0.065)
    assert line.share_broken(request, "error", 0.065, 20)[0] <= 3 / 20
    assert line.share_broken(request, "error", 0.065, 20, names_the_mix=False)[0] > 0.4


def test_prediction_sets_under_a_budget_for_good_parts_cover_defects_too():
    dataset = dataset_of([0, 0, 0, 1] * 10, np.random.default_rng(0))
    asked = {"": replace(USUAL["budget-10"], set_coverage=0.9)}
    assert naming_the_mix(asked, dataset, np.arange(40))[""].set_per_class
