"""Training to give a number: the noise's variance, the labels' units, and the whole command."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from demur.bundles import Bundle
from demur.core.settings import Settings
from demur.models.loading import open_predictor
from demur_training.data import DataRequest
from demur_training.make.training.choice import make_plan
from demur_training.options import TrainOptions
from demur_training.tasks.regression.fitting import InLabelUnits, NumberFitting
from tests.support.data import demur


def picture(generator, red, blurred):
    pixels = generator.normal((red, 100, 200 * blurred), 8, (16, 16, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def write_table(folder, count, value):
    generator, lines = np.random.default_rng(0), ["file,weight"]
    for index in range(count):
        red, blurred = generator.uniform(20, 230), index % 2
        Image.fromarray(picture(generator, red, blurred)).save(folder / f"{index}.png")
        lines.append(f"{index}.png,{value(red, generator.normal(0, 400 if blurred else 20))}")
    (folder / "weights.csv").write_text("\n".join(lines))
    return folder / "weights.csv"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """The weight is 5,000 and ten times the red. Blue images' labels are far noisier."""
    return write_table(
        tmp_path_factory.mktemp("weights"), 400, lambda red, noise: 5_000 + 10 * red + noise
    )


def test_an_ensemble_learns_the_value_and_where_it_is_noisy(table, tmp_path):
    options = ("--net", "small", "--noise-from", "dense1", "--epochs", 6, "--batch-size", 16)
    more = ("--members", 2, "--views", 2, "--samples", 12, "--tolerance", 300, "--sweep-images", 0)
    assert demur("train", table, "--task", "regression", "--out", tmp_path, *options, *more) is None
    bundle, generator = Bundle.open(tmp_path), np.random.default_rng(1)
    assert (bundle.manifest.error_limit, len(bundle.manifest.passes)) == (300, 4)
    predictor = open_predictor(bundle, Settings(device="cpu"))
    for red in (70, 180):
        clear, blurred = (predictor.predict(picture(generator, red, blue)) for blue in (0, 1))
        assert clear.prediction.value == pytest.approx(5_000 + 10 * red, abs=150)
        assert 2 * clear.uncertainty.aleatoric < blurred.uncertainty.aleatoric < 700
        assert clear.uncertainty.epistemic > 0
        assert np.ptp(clear.prediction.interval) < np.ptp(blurred.prediction.interval)


def test_the_usual_tolerance_is_stated_and_recorded(table, tmp_path, capsys):
    plan = make_plan(
        TrainOptions(DataRequest((str(table),), task="regression"), tmp_path, net="small", epochs=1)
    )
    assert plan.error_limit == pytest.approx(0.5 * np.sqrt(2_100**2 / 12 + 400**2 / 2), rel=0.15)
    assert f"off by more than {plan.error_limit:g}" in capsys.readouterr().err
    assert f"--tolerance {plan.error_limit}" in plan.command


def test_the_loss_fits_the_value_by_least_squares_and_the_variance_to_its_errors():
    truths = torch.tensor([1.0, 3, 10, 30])
    outputs = torch.tensor([[2.0, 0]] * 2 + [[20, np.log(100)]] * 2).float().requires_grad_()
    NumberFitting(()).loss(outputs, truths).backward()
    slopes = outputs.grad[:, 0] / (outputs[:, 0] - truths)
    assert torch.allclose(slopes, slopes[0])
    assert outputs.grad[:, 1].abs().max() < 1e-6


def test_tempering_finds_the_variance_that_made_the_errors():
    torch.manual_seed(0)
    network, raw = nn.Sequential(InLabelUnits(50, 10)), torch.randn(20_000, 2)
    before = network(raw)
    wanted = 0.5 * before[:, 1] + 3
    truths = before[:, 0] + (wanted / 2).exp() * torch.randn(len(raw))
    NumberFitting(()).temper(network, [(before.expand(3, -1, -1), truths)])
    assert torch.equal(network(raw)[:, 0], before[:, 0])
    assert torch.allclose(network(raw)[:, 1], wanted, atol=0.15)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--min-dice", 0.5), "regression, which takes no --min-dice"),
        (("--tolerance", 0), "a number above 0"),
        (("--tolerance", "nan"), "a number above 0"),
    ],
)
def test_a_bad_option_is_named(table, tmp_path, options, cause):
    assert cause in demur(
        "train", table, "--task", "regression", "--out", tmp_path / "out", *options
    )


def test_labels_that_are_all_equal_are_refused(tmp_path):
    table = write_table(tmp_path, 30, lambda *_: 2.5)
    assert "2.5" in demur("train", table, "--task", "regression", "--out", tmp_path / "out")
