"""A bundle answers alone only under a limit on error that stands, unless its owner says so."""

import json

import numpy as np
import pytest

import demur as package
from demur.bundles import METRICS, MODEL_CARD, REPORT, THRESHOLDS, Bundle
from demur.core.settings import read_settings
from demur.http.pages.upload import SAMPLES
from demur.models.error_targets import error_targets
from demur.models.promotion_checks import objections
from demur_training.calibration.requests import Succession
from demur_training.data import DataRequest
from demur_training.make.retraining.next_version import refit_thresholds
from demur_training.tasks.reading import load_dataset_for, open_source_for
from demur_training.writing import add_policies
from tests.support.data import demur, write_colours
from tests.support.score_tables import import_scores, write_scores
from tests.support.toy import toy_bundle, toy_policy

BUDGET = ("--rule", "budget", "--max-referred", "10%")
SPLITS = ["val"] * 1_500 + ["test"] * 500


def last_line(capsys):
    return capsys.readouterr().out.splitlines()[-1]


def assess(make_client, bundle):
    body = {"probabilities": {"a": 0.99, "b": 0.01}}
    return make_client(model_store=bundle.folder).post("/v1/assess", json=body).json()["referral"]


@pytest.mark.parametrize(("error", "default"), [(0, "risk-2"), (0.027, "risk-5")])
def test_the_default_is_the_usual_promise_or_the_next_that_stands(tmp_path, error, default):
    name, policy = import_scores(tmp_path / "m", np.full(3_000, error)).policy(None)
    assert (name, policy.certified) == (default, True)


@pytest.mark.parametrize("sampling", ["", "reviewed"])
def test_without_a_promise_everything_is_referred(tmp_path, sampling, make_client, capsys):
    folder = tmp_path / "m"
    if sampling:
        data = write_colours(tmp_path / "data", 60)
        rows = [f"{file},{file.parent.name},reviewed" for file in data.glob("*/*")]
        (data / "labels.csv").write_text("\n".join(["path,label,sampling", *rows]))
        options = ("--net", "small", "--size", 16, "--epochs", 1, "--sweep-images", 0)
        assert demur("train", data, "--out", folder, *options, "--keep-examples") is None
        assert not Bundle.open(folder).policy(None)[1].certified
        assert "data:image/png" not in (folder / REPORT).read_text()
    else:
        referral = assess(make_client, import_scores(folder, np.full(1_000, 0.43)))
        assert (referral["reasons"], referral["guarantee"]) == (["uncertified"], None)
    assert "Refers every image" in last_line(capsys)


def test_a_first_policy_is_the_default_only_if_it_limits_the_error(tmp_path):
    folder = toy_bundle(tmp_path / "m", policies={}).folder
    data = write_colours(tmp_path / "data", 120, blur=15)

    def default_after(*options):
        assert demur("calibrate", folder, data, *options) is None
        bundle = Bundle.open(folder)
        return bundle.default_policy, bundle.policy(None)[1].certified

    assert default_after(*BUDGET) == ("uncalibrated", False)
    assert default_after("--rule", "risk", "--max-error", "20%") == ("risk-20", True)
    assert list(Bundle.open(folder).policies) == ["budget-10", "risk-20"]
    assert "no limit on error" in demur("calibrate", folder, data, *BUDGET, "--name", "risk-20")
    assert default_after(*BUDGET, "--default") == ("budget-10", True)


def test_a_new_version_keeps_a_default_without_a_limit_only_if_it_was_asked_for(tmp_path):
    weak = import_scores(tmp_path / "m", np.full(500, 0.4))
    generator, splits = np.random.default_rng(1), ["val", "calibration", "test"] * 100
    table = write_scores(tmp_path / "new.csv", generator, np.full(300, 0.4), split=splits)

    def next_default(name):
        old = Bundle.open(weak.folder)
        source = open_source_for([old], DataRequest.of(table))
        dataset = load_dataset_for(old, source, skip_unreadable=False)
        refit_thresholds(
            Succession(old, lambda _: 1), dataset, tmp_path / name, read_settings(), False
        )
        return Bundle.open(tmp_path / name).default_policy

    # As release 2 wrote it.
    stored = json.loads((weak.folder / THRESHOLDS).read_text()) | {"default": "budget-10"}
    (weak.folder / THRESHOLDS).write_text(json.dumps(stored))
    assert next_default("unasked") == "risk-2"
    assert "with no limit on error" in objections(weak, Bundle.open(weak.folder))[0]
    assert demur("calibrate", weak.folder, tmp_path / "m.csv", *BUDGET, "--default") is None
    assert next_default("asked") == "budget-10"
    assert objections(weak, Bundle.open(weak.folder)) == []


def test_a_promise_that_the_test_images_break_is_not_certified(tmp_path, make_client, capsys):
    good = import_scores(tmp_path / "good", np.zeros(2_000), split=SPLITS)
    bad = import_scores(tmp_path / "bad", np.repeat([0, 0.2], [1_500, 500]), split=SPLITS)
    assert "not certified and refer every image: risk-1, risk-2, risk-5" in last_line(capsys)
    referral = assess(make_client, bad)
    assert (referral["refer"], referral["guarantee"]) == (True, None)
    assert (bool(error_targets(good)), error_targets(bad)) == (True, [])
    assert "'risk-2' would lose its guarantee" in " ".join(objections(good, bad))
    outcome = json.loads((bad.folder / METRICS).read_text())["policies"]["risk-2"]
    assert (outcome["accepted"], outcome["promises"][0]["status"]) == (0, "broken")
    assert "| `risk-2` (default) | 0.00% | n/a | Broken |" in (bad.folder / MODEL_CARD).read_text()

    again = ("--rule", "risk", "--max-error", "2%", "--default")
    assert "not certified" in demur("calibrate", bad.folder, tmp_path / "bad.csv", *again)


def test_after_a_break_a_looser_promise_stands_only_if_the_test_images_keep_it(tmp_path):
    def policies(wrong):
        errors = np.repeat([0, 1, 0], [1_500, wrong, 500 - wrong])
        bundle = import_scores(tmp_path / str(wrong), errors, split=SPLITS)
        return bundle.policy(None)[0], [bundle.policies[f"risk-{n}"].certified for n in (1, 2, 5)]

    assert policies(20) == ("risk-5", [False, False, True])
    assert policies(28) == ("risk-2", [False, False, False])


def test_a_stored_promise_that_its_own_report_breaks_is_seen_and_can_be_withdrawn(tmp_path, capsys):
    old, new = toy_bundle(tmp_path / "old"), toy_bundle(tmp_path / "new")
    data = write_colours(tmp_path / "data", 200, blur=110)
    assert demur("evaluate", new.folder, data, "--out", tmp_path / "r", "--sweep-images", 0) is None
    assert "broke the promise of risk-2" in last_line(capsys)
    assert Bundle.open(new.folder) == new

    # As release 2 left a bundle.
    (tmp_path / "r" / METRICS).rename(new.folder / METRICS)
    assert objections(old, new) == ["Its own test images broke the promise of 'risk-2'."]
    assert objections(old, add_policies(new, {"risk-2": toy_policy(0.4)})) == []
    assert demur("evaluate", new.folder, data, "--out", new.folder, "--sweep-images", 0) is None
    assert not Bundle.open(new.folder).policy(None)[1].certified


def test_a_reply_names_the_unit_also_of_a_policy_that_was_stored_without_it(tmp_path, make_client):
    bundle = import_scores(tmp_path / "m", np.zeros(1_600), group=np.arange(1_600) // 2)
    stored = json.loads((bundle.folder / THRESHOLDS).read_text())
    assert stored["policies"]["risk-2"]["guarantee"].pop("unit") == "group"
    (bundle.folder / THRESHOLDS).write_text(json.dumps(stored))
    assert Bundle.open(bundle.folder).policy_versions == bundle.policy_versions
    assert assess(make_client, bundle)["guarantee"]["unit"] == "group"
    assert "each group" in bundle.policies["budget-10"].describe()
    by_image = import_scores(tmp_path / "by-image", np.zeros(800))
    assert "'risk-2' would lose its guarantee" in " ".join(objections(by_image, bundle))


def test_the_rare_class_is_screened_for_and_its_misses_are_printed(tmp_path, capsys):
    rows = ["good,0.01,0.99"] * 391 + ["bad,0.99,0.01"] * 4 + ["bad,0.01,0.99"] * 5
    lines = [f"{row},{split}" for split in ["val"] * 4 + ["test"] for row in rows]
    (tmp_path / "t.csv").write_text("\n".join(["label,bad,good,split", *lines]))
    assert demur("import", tmp_path / "t.csv", "--out", tmp_path / "m") is None
    assert "5 of the 9 'bad' images (55.6%) are accepted" in capsys.readouterr().out
    screening = json.loads((tmp_path / "m" / METRICS).read_text())["screening"]
    assert screening["positive"] == "bad"
    assert screening["with_referral"]["rates"]["sensitivity"]["value"] == 4 / 9

    limit = ("--rule", "risk", "--max-missed", "bad=90%")
    assert demur("calibrate", tmp_path / "m", tmp_path / "t.csv", *limit) is None
    missed = Bundle.open(tmp_path / "m").policies["risk-by-class"].evidence.missed["bad"]
    assert missed == pytest.approx(5 / 9, abs=0.1)
    assert f"Expect {missed:.1%} of true 'bad' images" in capsys.readouterr().out


@pytest.mark.parametrize(("sample", "refer"), [("cat", False), ("rocket", True), ("coffee", True)])
def test_the_shipped_default_refers_the_samples_that_are_of_none_of_its_classes(sample, refer):
    assert package.load("cifar10").predict(SAMPLES[sample].read()).referral.refer == refer
