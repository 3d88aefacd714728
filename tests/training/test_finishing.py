"""The steps that end every bundle, called apart, and the help of the commands that run them."""

import numpy as np
import pytest

from demur.bundles.manifest import EXAMPLES, FAMILIARITY, REPORT
from demur.core.settings import read_settings
from demur_training.data import Split, load_dataset
from demur_training.data.dealing import deal_for_import
from demur_training.data.history import History
from demur_training.make.finishing import add_checks, certify, finish
from demur_training.options import FinishOptions
from demur_training.tasks.reading import open_source
from tests.support.data import demur, write_colours
from tests.support.toy import toy_bundle


@pytest.fixture
def bundle(tmp_path):
    return toy_bundle(tmp_path / "toy", policies={})


@pytest.fixture
def data(bundle, tmp_path):
    source = open_source(write_colours(tmp_path / "images", 120, blur=10))
    manifest = bundle.manifest
    dataset = load_dataset(source.with_classes(manifest.classes), manifest.preprocessing)
    return deal_for_import(dataset, seed=0)


def test_a_check_is_fitted_once_unless_rows_are_given(bundle, data):
    settings, options = read_settings(), FinishOptions(keep_examples=True)
    checked = add_checks(bundle, data, options, settings)
    assert {FAMILIARITY, EXAMPLES} <= checked.manifest.files.keys()
    first, other_share = checked.manifest.files[FAMILIARITY], FinishOptions(max_unfamiliar=0.2)
    assert add_checks(checked, data, other_share, settings).manifest.files[FAMILIARITY] == first
    again = add_checks(checked, data, other_share, settings, data.rows(Split.TRAINING))
    assert again.manifest.files[FAMILIARITY] != first


def test_policies_need_no_other_step(bundle, data):
    certified = certify(bundle, data, read_settings()).bundle
    assert certified.policies["risk-2"].evidence.images == data.sizes[Split.CALIBRATION]
    assert FAMILIARITY not in certified.manifest.files


def test_without_its_report_a_bundle_is_still_measured_and_records_its_images(bundle, data):
    options, settings = FinishOptions(sweep_images=0), read_settings(write_reports=False)
    metrics = finish(bundle, data, History.empty(), options, settings)
    assert metrics.images == data.sizes[Split.CALIBRATION]
    assert np.array_equal(History.of(bundle).splits_of(data.dataset), data.splits)
    assert not (bundle.folder / REPORT).exists()


@pytest.mark.parametrize("command", ["train", "import", "calibrate", "evaluate", "tune", "retrain"])
def test_help_starts_with_a_few_flags_and_puts_the_rest_under_headings(command, capsys):
    demur(command, "--help")
    sections = capsys.readouterr().out.split("\n\n")
    counts = {text.split(":")[0]: text.count("\n  --") for text in sections if "\n  --" in text}
    assert next(iter(counts)) == "Options"
    assert counts["Options"] <= 5
    assert counts["Other options"] <= 5
    assert "Reading the data" in counts
