"""Data that invites a false promise of 2%, which at most 5% of calibrations may give."""

import shutil

import numpy as np
import pytest

from demur.bundles import Bundle
from tests.support.data import demur, write_colours
from tests.support.score_tables import import_scores, write_scores

RUNS = 20
PATIENTS = [f"P{number}" for number in range(1_000)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It learned from `PATIENTS`."""
    folder = tmp_path_factory.mktemp("false-certificates") / "model"
    patients, splits = [*PATIENTS, *[""] * 40], ["train"] * 1_000 + [""] * 40
    return import_scores(folder, np.zeros(1_040), patient=patients, split=splits).folder


@pytest.fixture
def certified(model, tmp_path):
    """The policies that were certified, of `runs` calibrations on such tables."""

    def calibrate(errors, runs=RUNS, **columns):
        policies = []
        for seed in range(1, runs + 1):
            table = write_scores(tmp_path / "t.csv", np.random.default_rng(seed), errors, **columns)
            copy = shutil.copytree(model, tmp_path / "copy", dirs_exist_ok=True)
            flags = ("--label-column", "label", "--rule", "risk", "--max-error", "2%")
            assert demur("calibrate", copy, table, *flags) is None
            policies.append(Bundle.open(copy).policies["risk-2"])
        return [policy for policy in policies if policy.certified]

    return calibrate


def test_test_images_that_are_worse_than_the_calibration_images(certified):
    def with_test_error(error, **options):
        splits = ["val"] * 500 + ["test"] * 4_000
        return certified(np.repeat([0, error], [500, 4_000]), split=splits, **options)

    assert len(with_test_error(0.033)) <= 0.05 * RUNS
    assert len(with_test_error(0.015, runs=2)) == 2


def test_one_duplicate_makes_no_promise_about_groups(certified):
    # The traffic has 22 lots of one wrong image, and 978 lots of 50 right ones. So 2.2% of the
    # lots give a wrong image, which a sample of images hardly shows.
    policies = certified(np.full(600, 22 / 48_922), id=[0, *range(599)])
    assert len(policies) > RUNS / 2
    assert sum(policy.evidence.unit == "group" for policy in policies) <= 0.05 * RUNS


def test_a_few_large_hard_groups_get_no_promise_about_images(certified):
    # 2.2% of the images are wrong, all of them in two of the 502 groups.
    errors, groups = np.repeat([0, 0.044], 500), [*range(500), *["large", "huge"] * 250]
    policies = certified(errors, group=groups)
    assert len(policies) > RUNS / 2
    assert sum("each group" not in policy.describe() for policy in policies) <= 0.05 * RUNS
    assert {policy.guarantee.unit for policy in policies} == {"group"}


def test_new_images_of_training_patients(certified):
    # The model is right on those it knows, however their names are typed, and 2.2% wrong on others.
    patients = [*map(str.lower, PATIENTS), *(f"new {number}" for number in range(400))]
    assert len(certified(np.repeat([0, 0.022], [1_000, 400]), patient=patients)) <= 0.05 * RUNS
    assert len(certified(np.zeros(1_400), runs=1, patient=patients)) == 1


@pytest.mark.parametrize(("gap", "certifies"), [(None, True), ("open", False), ("deleted", False)])
def test_the_gaps_of_an_exported_sample(store, tmp_path, gap, certifies):
    folder = write_colours(tmp_path / "export" / "images", 130, blur=10).parent
    files = sorted(folder.glob("images/*/*"), key=lambda file: file.name)
    rows = [f"{file.relative_to(folder)},{file.parent.name}" for file in files[:100]]
    (folder / "labels.csv").write_text("\n".join(["path,label", *rows]))
    gaps = {None: [], "deleted": [",,deleted"] * 30}
    gaps["open"] = [f"{file.relative_to(folder)},,case" for file in files[100:]]
    (folder / "unknown.csv").write_text("\n".join(["path,group,case", *gaps[gap]]))
    limit = ("--rule", "risk", "--max-error", "10%")
    assert demur("calibrate", store / "colours", folder / "labels.csv", *limit) is None
    assert Bundle.open(store / "colours").policies["risk-10"].certified == certifies
