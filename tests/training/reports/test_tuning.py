import numpy as np

import demur
from demur.bundles.bundle import Bundle
from demur_training.data import Split
from demur_training.data.history import History
from tests.support import data
from tests.support.exported import write_onnx
from tests.support.toy import toy_bundle


def test_a_rate_that_drowns_the_signal_is_lowered_and_the_copy_serves(tmp_path, capsys):
    bundle = toy_bundle(tmp_path / "toy", rate=0.98)
    (bundle.folder / "reading.json").write_text("{}")
    colours = data.write_colours(tmp_path / "colours", 600, blur=60)
    assert (
        data.demur(
            "tune", bundle.folder, colours, "--validation-images", 400, "--out", tmp_path / "tuned"
        )
        is None
    )
    tuned = Bundle.open(tmp_path / "tuned")
    (site,) = tuned.manifest.noise
    assert 0 < site.rate <= 0.9
    assert (
        f"use the rate {site.rate}, with T = {tuned.manifest.samples}." in capsys.readouterr().out
    )
    assert len(History.of(tuned).used[Split.VALIDATION]) == 400
    assert (tuned.folder / "reading.json").read_text() == "{}"

    result = demur.load(tuned.folder).predict(np.uint8([[[255, 0, 0]]]))
    assert (result.samples, result.referral.reasons) == (tuned.manifest.samples, ("uncertified",))
    assert data.demur("calibrate", tuned.folder, colours, "--rule", "mean") is None
    assert Bundle.open(tuned.folder).policies["mean"].evidence.images == 200


def test_a_good_rate_is_kept_and_needs_few_draws(tmp_path, capsys):
    bundle = toy_bundle(tmp_path / "toy", rate=0.001)
    colours = data.write_colours(tmp_path / "colours", 300, blur=60)
    assert data.demur("tune", bundle.folder, colours) is None
    assert "keep the rate, with T = 2." in capsys.readouterr().out


def test_too_few_errors_are_named(store, tmp_path):
    easy = data.write_colours(tmp_path / "easy", 30, blur=1)
    assert "Only 0 of these 30" in data.demur("tune", store / "colours", easy)


def test_validation_images_that_guided_a_calibration_can_still_tune(tmp_path):
    colours, out = data.write_colours(tmp_path / "colours", 200, blur=20), tmp_path / "out"
    model = write_onnx(tmp_path / "model.onnx")
    options = ("--classes", "red,green,blue", "--draws", "none", "--out", out)
    assert data.demur("import", model, "--data", colours, *options) is None
    assert data.demur("calibrate", out, colours, "--rule", "risk", "--max-error", "50%") is None
    # It gets past choosing images, as far as finding that this model has no rate.
    assert "no rate to tune" in data.demur("tune", out, colours)
