"""`demur calibrate`, `evaluate` and `compare` on masks and on numbers."""

import csv
import json

import numpy as np
import pytest
from PIL import Image
from scipy.stats import norm
from sklearn import metrics as oracle

import demur
from demur.images import decode_mask
from tests.support.data import demur as run
from tests.support.tasks import mask_bundle, number_bundle

IMAGES = 60


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    """Smooth blobs of several sizes, whose true outlines are at another grey than the model's."""
    root, random = tmp_path_factory.mktemp("cells"), np.random.default_rng(0)
    for name in ("images", "masks"):
        (root / name).mkdir()
    for number in range(IMAGES):
        coarse = Image.fromarray(random.integers(0, 256, (5, 5), np.uint8))
        image = coarse.resize(random.integers(30, 50, 2).tolist(), Image.Resampling.BICUBIC)
        image.save(root / "images" / f"{number}.png")
        truth = np.asarray(image) > 128 + random.normal(0, 25)
        Image.fromarray(truth * np.uint8(255)).save(root / "masks" / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def grades(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("grades"), np.random.default_rng(0)
    lines = ["path,value"]
    for number in range(IMAGES):
        pixels = random.integers(0, [120, 256, 120], 3) + random.integers(0, 40, (8, 8, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / f"{number}.png")
        lines.append(f"{number}.png,{pixels[..., 0].mean() / 25.5 + random.normal(0, 0.7):.3f}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root


def reported(bundle, data, out):
    assert not run("evaluate", bundle.folder, data, "--out", out)
    with (out / "predictions.csv").open() as file:
        return json.loads((out / "metrics.json").read_text()), list(csv.DictReader(file))


def test_a_mask_report_agrees_with_the_replies(cells, tmp_path):
    bundle = mask_bundle(tmp_path / "model")
    found, rows = reported(bundle, cells, tmp_path / "out")
    model, pixels = demur.load(bundle.folder), []
    for row in rows:
        reply = model.predict(cells / row["file"], include=["mask", "doubt"])
        truth = np.asarray(Image.open(cells / row["file"].replace("images", "masks"))).ravel() > 0
        mask, doubt = (decode_mask(each).ravel() for each in (reply.mask, *reply.maps.values()))
        assert float(row["dice"]) == pytest.approx(oracle.f1_score(truth, mask, zero_division=1))
        assert row["correct"] == str(float(row["dice"]) >= 0.8).upper()
        assert row["refer"] == str(reply.referral.refer).upper()
        pixels.append([truth, mask, doubt])
    truth, mask, doubt = np.hstack(pixels)
    assert 0 < found["accuracy"] < 1
    assert found["mean_iou"] == pytest.approx(oracle.jaccard_score(truth, mask, average="macro"))
    assert found["by_class"]["cell"]["dice"] == pytest.approx(oracle.f1_score(truth, mask))
    entropy = found["pixel_scores"]["predictive_entropy"]
    assert entropy["auroc"] == pytest.approx(oracle.roc_auc_score(truth != mask, doubt))
    uncertain = doubt / 255 > entropy["curves"]["thresholds"][20]
    assert entropy["curves"]["ua"][20] == pytest.approx(((truth != mask) == uncertain).mean())
    assert (tmp_path / "out/report.html").read_text().count("Its wrong pixels") == 12


def test_a_number_report_agrees_with_the_replies(grades, tmp_path, capsys):
    bundle = number_bundle(tmp_path / "model")
    found, rows = reported(bundle, grades, tmp_path / "out")
    model, truths = demur.load(bundle.folder), np.array([float(row["label"]) for row in rows])
    replies = [model.predict(grades / row["file"]) for row in rows]
    values, low, high, deviations = np.transpose(
        [(r.prediction.value, *r.prediction.interval, r.uncertainty.total) for r in replies]
    )
    assert found["rmse"]["value"] == pytest.approx(oracle.root_mean_squared_error(truths, values))
    densities = norm.logpdf(truths, values, deviations)
    assert found["log_likelihood"]["value"] == pytest.approx(densities.mean(), rel=1e-5)
    covered = (low <= truths) & (truths <= high)
    assert found["intervals"]["overall"]["covered"]["value"] == pytest.approx(covered.mean())
    narrowest = np.argsort(deviations)[: IMAGES // 5]
    assert found["intervals"]["by_width"][0]["covered"]["value"] == covered[narrowest].mean()
    assert [float(row["interval_high"]) for row in rows] == pytest.approx(high, rel=1e-5)
    assert "The 90% intervals held the true value for" in capsys.readouterr().out


def test_calibrating_gives_each_value_an_interval(grades, tmp_path):
    bundle = number_bundle(tmp_path / "model", policies={})
    for name, more in (("usual", ()), ("narrow", ("--set-coverage", "50%"))):
        assert not run("calibrate", bundle.folder, grades, "--rule", "mean", "--name", name, *more)
    model = demur.load(bundle.folder)
    replies = [model.predict(grades / "0.png", policy=name) for name in ("usual", "narrow")]
    assert np.ptp(replies[0].prediction.interval) > 1.5 * np.ptp(replies[1].prediction.interval)
    assert "at least 90% of all images" in model.bundle.policies["usual"].describe()


def test_masks_are_calibrated_on_their_expected_loss(cells, tmp_path):
    bundle = mask_bundle(tmp_path / "model", policies={})
    assert not run("calibrate", bundle.folder, cells, "--rule", "risk", "--max-error", "60%")
    referral = demur.load(bundle.folder).predict(cells / "images/0.png").referral
    assert (referral.score, referral.guarantee.targets[0].max) == ("expected_loss", 0.6)


@pytest.mark.parametrize(("make", "data"), [(mask_bundle, "cells"), (number_bundle, "grades")])
def test_two_models_are_compared(make, data, request, tmp_path):
    folders = [make(tmp_path / name).folder for name in ("one", "two")]
    words = (*folders, request.getfixturevalue(data), "--out", tmp_path, "--no-images")
    assert not run("compare", *words)
    (difference,) = json.loads((tmp_path / "metrics.json").read_text())["differences"]
    assert difference["figures"]["error"]["value"] == 0


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (("--always-refer", "cell"), "--always-refer does not apply to a segmentation model"),
        (("--set-coverage", "90%"), "--set-coverage does not apply"),
        (("--max-missed", "cell=5%"), "A target for one class does not apply"),
        (("--fast",), "--fast does not apply"),
        (("--score", "total"), "A segmentation model has no score total"),
    ],
)
def test_another_tasks_option_is_refused_in_a_line(option, message, cells, tmp_path):
    folder = mask_bundle(tmp_path / "model").folder
    assert message in run(
        "calibrate", folder, cells, "--rule", "risk", "--max-error", "10%", *option
    )
