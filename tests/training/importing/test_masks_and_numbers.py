"""`demur import` of networks that give a mask or a number."""

import numpy as np
import pytest
from scipy import special

import demur
from demur.images import decode_mask
from demur.runtime.session import open_session
from demur_training.graphs.importer import Measured
from demur_training.tasks.regression.importing import fit_posterior
from demur_training.tasks.regression.outputs import OwnNoise
from demur_training.tasks.segmentation import importing as member
from tests.support import data
from tests.support.exported import write_onnx
from tests.support.exported_tasks import (
    cell,
    deviation,
    write_cells,
    write_regressor,
    write_segmenter,
    write_values,
)

PIXELS, MASK = cell(np.random.default_rng(1), (64, 64))
pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    return write_values(tmp_path_factory.mktemp("values") / "set", 400)


def imported(file, *flags):
    assert (
        data.demur("import", file, "--out", file.parent / "out", "--sweep-images", 0, *flags)
        is None
    )
    return demur.load(file.parent / "out")


def plain(colour):
    return np.full((8, 8, 3), colour, np.uint8)


@pytest.mark.parametrize("draws", ["none", "dropout"])
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"side": 64, "batch": 1, "outputs": 1, "ending": "Sigmoid"},
        {"last": True, "ending": "Softmax", "kernel": 3},
        {"enlarge": "align_corners", "outputs": 1},
    ],
)
def test_a_segmentation_network_keeps_its_answers(tmp_path, form, draws):
    file = write_segmenter(tmp_path / "m.onnx", **form)
    model = imported(file, "--draws", draws, "--samples", 50)
    manifest = model.bundle.manifest
    assert (manifest.task, manifest.method, manifest.error_limit) == ("segmentation", draws, 0.8)
    planes = (PIXELS if form.get("last") else PIXELS.transpose(2, 0, 1))[None] / np.float32(255)
    own = open_session(file.read_bytes(), "cpu", None).run(None, {"image": planes})[0][0]
    own = own.transpose(2, 0, 1) if form.get("last") else own
    if not form.get("ending"):
        own = special.softmax(own, axis=0) if len(own) == 2 else special.expit(own)
    reply = model.predict(PIXELS, include=["mask"])
    assert np.mean(decode_mask(reply.mask) != (own[-1] > 0.5)) <= (
        0.002 if draws == "dropout" else 0
    )
    entropy = (special.entr(own[-1]) + special.entr(1 - own[-1])).mean()
    assert reply.uncertainty.predictive_entropy == pytest.approx(
        entropy, rel=0.4 if draws == "dropout" else 0.1
    )
    assert (reply.uncertainty.mutual_information or 0) > 0 or draws == "none"
    larger = model.predict(np.tile(PIXELS, (2, 3, 1))[:-3], include=["mask"])
    assert np.mean(decode_mask(larger.mask) != np.tile(MASK, (2, 3))[:-3]) < 0.02


def test_masks_certify_a_network_whose_draws_follow_the_posterior(tmp_path, monkeypatch):
    fitted = []
    monkeypatch.setattr(member, "fit_prior", lambda curvature, *_: fitted.append(curvature) or 0.5)
    file, cells = (
        write_segmenter(tmp_path / "m.onnx", enlarge=None),
        write_cells(tmp_path / "d", 60),
    )
    model = imported(file, "--data", cells, "--min-dice", 0.7, "--classes", "background,cell")
    assert (model.bundle.manifest.method, model.classes) == ("laplace", ("background", "cell"))
    reply = model.predict(PIXELS[:40, :48])
    assert (reply.min_dice, reply.referral.guarantee is not None) == (0.7, True)

    logits = model.source.begin(np.full((1, 32, 32, 3), 200, np.uint8)).draw(np.arange(1), 0, 2_000)
    spread = np.random.default_rng(0).normal(1 / 3, 0.02, (8, 3)).sum(axis=1)
    deviations = fitted[0].deviations(np.tanh(spread * 200 / 255 - 0.5)[None], 0.5)[0]
    along_axes = logits[0, :, :, 3, 5] @ fitted[0].output_axes
    assert along_axes.std(axis=0) == pytest.approx(deviations, rel=0.06)


@pytest.mark.parametrize(
    ("form", "draws", "method"),
    [
        ({"opset": 7}, "laplace", "laplace"),
        ({}, "dropout", "dropout"),
        ({"squash": True}, "laplace", "none"),
    ],
)
def test_the_noise_of_a_network_with_one_output_is_fitted(tmp_path, values, form, draws, method):
    file = write_regressor(tmp_path / "m.onnx", **form)
    model = imported(file, "--data", values, "--tolerance", 1, "--draws", draws)
    clear, blue = model.predict(plain((51, 99, 51))), model.predict(plain((51, 99, 230)))
    assert model.bundle.manifest.method == method
    assert clear.prediction.value == pytest.approx(2, abs=0.15)
    assert clear.prediction.interval[0] < 2 < clear.prediction.interval[1]
    assert blue.uncertainty.aleatoric > 1.5 * clear.uncertainty.aleatoric
    if method != "none":
        assert blue.uncertainty.aleatoric == pytest.approx(deviation(0.9), rel=0.4)
        assert clear.uncertainty.aleatoric < deviation(0.9) / 3
        assert clear.uncertainty.epistemic > 0


@pytest.mark.parametrize("second", ["log-variance", "variance", "deviation"])
def test_a_second_output_is_the_noise(tmp_path, values, second):
    file = write_regressor(tmp_path / "m.onnx", second=second)
    flags = ("--data", values) if second == "deviation" else ("--second-output", second)
    reply = imported(file, "--tolerance", 1, *flags).predict(plain((102, 0, 204)))
    assert reply.prediction.value == pytest.approx(4, abs=0.05)
    assert reply.uncertainty.aleatoric == pytest.approx(deviation(0.8), rel=1e-4)


def test_two_regression_networks_make_an_ensemble(tmp_path):
    files = [write_regressor(tmp_path / f"{n}.onnx", second="variance", squash=n) for n in (0, 1)]
    model = imported(*files, "--tolerance", 1, "--second-output", "variance")
    reply, answers = model.predict(plain((255, 0, 0))), [10, 10 * np.tanh(1)]
    assert reply.prediction.value == pytest.approx(np.mean(answers))
    assert reply.uncertainty.epistemic == pytest.approx(np.std(answers), rel=1e-4)


def test_another_tasks_data_is_refused_in_one_line(tmp_path, values):
    file = write_segmenter(tmp_path / "m.onnx")
    message = data.demur(
        "import", file, "--out", tmp_path / "o", "--min-dice", 0.7, "--data", values
    )
    assert message.endswith("has values, which are for --task regression and not for segmentation.")
    folder = imported(file).bundle.folder
    assert "is for segmentation, and set has values" in data.demur(
        "calibrate", folder, values, "--rule", "mean"
    )


def test_the_posterior_is_that_of_bayesian_linear_regression():
    generator = np.random.default_rng(0)
    inputs, log_variances = generator.normal(size=(50, 4)), generator.normal(size=50)
    outputs = np.column_stack([np.zeros(50), log_variances])
    measured = Measured(inputs, inputs, outputs, generator.normal(size=50))
    curvature, prior = fit_posterior(measured, measured, OwnNoise("log-variance"))
    precisions = np.exp(-log_variances)
    covariance = np.linalg.inv(inputs.T * precisions @ inputs + prior * np.eye(4))
    variances = np.diag(inputs @ covariance @ inputs.T) + 1 / (precisions.sum() + prior)
    assert curvature.deviations(inputs, prior)[:, 0] ** 2 == pytest.approx(variances)


@pytest.mark.parametrize(
    ("write", "flags", "cause"),
    [
        (lambda p: write_onnx(p, side=32), ("--task", "segmentation"), "no segmentation network"),
        (write_onnx, ("--tolerance", 1), "no regression network"),
        (write_segmenter, ("--task", "classification", "--size", 32), "--task segmentation"),
        (write_segmenter, ("--min-dice", 0.5, "--tolerance", 1), "--tolerance is for regression"),
        (write_segmenter, ("--min-dice", 80), "at most 1"),
        (write_segmenter, ("--draws", "sgld"), "not for segmentation"),
        (write_segmenter, ("--size", 100), "a multiple of that"),
        (lambda p: write_segmenter(p, ending="Sigmoid"), (), "several labels a pixel"),
        (write_regressor, ("--task", "regression"), "--tolerance"),
        (write_regressor, ("--second-output", "variance"), "only one number"),
    ],
)
def test_the_wrong_network_or_flag_gets_one_line(tmp_path, write, flags, cause):
    write(tmp_path / "m.onnx")
    message = data.demur("import", tmp_path / "m.onnx", "--out", tmp_path / "out", *flags)
    assert cause in message
    assert "\n" not in message
    assert not (tmp_path / "out").exists()
