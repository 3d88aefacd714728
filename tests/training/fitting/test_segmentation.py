"""Training to segment: crops, the loss, export at any size, and the whole command."""

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import f1_score
from torch.nn import functional

from demur.bundles import Bundle
from demur.core.settings import Settings
from demur.images import IGNORED, Preprocessing, decode_mask
from demur.models.loading import open_predictor
from demur_training.make.training.checkpoints import EarlierRun
from demur_training.make.training.choice import make_plan
from demur_training.networks.exporting import export_network
from demur_training.networks.layers import FAMILIES, Noise, Normalise
from demur_training.options import TrainOptions
from demur_training.tasks.segmentation import pyramid
from demur_training.tasks.segmentation.fitting import Crops, MaskFitting
from tests.support.data import demur
from tests.support.predictors import unchecked

CPU = torch.device("cpu")


def discs(generator, height, width):
    """Bright discs on a noisy ground, and their mask."""
    down, across = np.ogrid[:height, :width]
    centres = generator.random((3, 2)) * (height, width)
    mask = np.any([np.hypot(down - y, across - x) < 8 for y, x in centres], axis=0)
    return (60 + 120 * mask + generator.integers(0, 60, mask.shape)).astype(np.uint8), mask


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("discs"), np.random.default_rng(0)
    for index in range(40):
        image, mask = discs(generator, *generator.integers(28, 50, 2))
        for name, pixels in (("images", image), ("masks", mask * np.uint8(255))):
            (folder / name).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("store") / "discs"
    options = ("--net", "compact", "--size", 32, "--epochs", 4, "--batch-size", 6, "--samples", 4)
    assert demur("train", data, "--out", out, *options, "--min-dice", 0.7) is None
    return Bundle.open(out)


def test_the_command_gives_a_model_for_images_of_any_size(model):
    assert (model.manifest.task, model.manifest.error_limit) == ("segmentation", 0.7)
    assert "--min-dice 0.7" in (model.folder / "MODEL_CARD.md").read_text()
    image, truth = discs(np.random.default_rng(1), 71, 105)
    reply = open_predictor(model, Settings(device="cpu")).predict(image, include=["mask"])
    assert f1_score(truth.ravel(), decode_mask(reply.mask).ravel()) > 0.85
    assert reply.uncertainty.mutual_information > 0


def test_a_continued_run_may_change_the_noise_and_the_classes(model):
    earlier = EarlierRun.open(model.folder)
    noise = Noise("gaussian-dropconnect", 0.1)
    network = pyramid.from_scratch(Normalise([0], [1]), 32, 3, noise, "hidden")
    earlier.load_into(network, ("new", *model.manifest.classes))
    assert torch.equal(network.output[1].layer.weight[4:], earlier.weights["output.1.weight"])
    assert torch.equal(network.hidden[0].layer.weight, earlier.weights["hidden.0.weight"])


def test_with_no_download_it_fits_a_network_from_scratch_into_the_time(data, tmp_path, capsys):
    plan = make_plan(TrainOptions(str(data), tmp_path, minutes=1))
    assert "Chose compact, from scratch, at 64 pixels" in capsys.readouterr().err
    assert (plan.error_limit, plan.samples, plan.side) == (0.8, 16, 64)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "none"])
def test_every_family_exports_masks_that_fit_any_size(family, tmp_path):
    # Tracing a whole pyramid takes seconds, and the test of the command covers that.
    decoder = torch.nn.Conv2d(1, pyramid.DECODER_WIDTHS[0], 4, 4)
    network = pyramid.under_head(Normalise([0], [1]), decoder, 2, Noise(family, 0.2), "features")
    pixels = np.random.default_rng(0).integers(256, size=(2, 32, 32, 1), dtype=np.uint8)
    form = Preprocessing(width=128, height=128, colour="grey", tile_margin=32)
    task = {"task": "segmentation", "error_limit": 0.8}
    bundle, difference = export_network(network, tmp_path, "ab", form, pixels, 4, **task)
    assert difference < 1e-4
    assert {site.shape[-2:] for site in bundle.manifest.noise} == {(1, 1)}
    wide = np.tile(pixels[:1], (1, 1, 3, 1))
    draws = unchecked(bundle).source.begin(wide).draw(np.arange(1), 0, 4)[0]
    assert np.unique(draws, axis=0).shape == (4, 2, 16, 48)


def test_a_mask_moves_with_its_image_and_padding_is_ignored():
    blocks = np.random.default_rng(0).integers(2, size=(5, 3), dtype=np.uint8)
    mask = blocks.repeat(9, 0).repeat(9, 1)
    crops = Crops([mask[..., None] * np.uint8(255)], lambda _: mask, np.zeros(40, int), 32)
    torch.manual_seed(0)
    images, masks = crops.take_changed(crops.rows, ("flip", "upend", "turn", "shift", "zoom"), CPU)
    counted = masks != IGNORED
    assert set(masks.unique().tolist()) == {0, 1, IGNORED}
    assert ((images[:, 0] > 0.5) == masks)[counted].float().mean() > 0.99
    assert len(masks.unique(dim=0)) > 30


def test_the_loss_is_that_of_the_enlarged_logits():
    torch.manual_seed(0)
    logits, masks = torch.randn(2, 3, 4, 4), torch.randint(3, (2, 8, 8), dtype=torch.uint8)
    masks[0, :3] = IGNORED
    whole, counted = functional.interpolate(logits, scale_factor=2), masks != IGNORED
    entropy = functional.cross_entropy(whole, masks.long(), ignore_index=IGNORED)
    given, true = whole.softmax(1).movedim(1, 3)[counted], torch.eye(3)[masks[counted].long()]
    dice = (2 * (given * true).sum(0) / (given + true).sum(0)).mean()
    task = MaskFitting(("a", "b", "c"))
    assert torch.allclose(task.loss(logits, masks), entropy + 1 - dice)
    assert task.loss(logits, torch.full_like(masks, IGNORED)) == 0


def test_validation_measures_dice_without_the_background():
    torch.manual_seed(0)
    logits, masks = torch.randn(1, 1, 3, 8, 8), torch.randint(3, (1, 8, 8), dtype=torch.uint8)
    masks[0, 0] = IGNORED
    pair = masks[0, 1:].ravel(), logits[0, 0].argmax(0)[1:].ravel()
    found = MaskFitting(("background", "a", "b")).judge([(logits, masks)], 0.8)
    assert 1 - found.error == pytest.approx(f1_score(*pair, labels=[1, 2], average="macro"))
    assert found.misses.item() == pytest.approx(found.error / 0.2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--views", 2), "segmentation, which takes no --views"),
        (("--tolerance", 2), "segmentation, which takes no --tolerance"),
        (("--min-dice", 80), "at most 1"),
        (("--net", "hf:any"), "Segmentation takes --net compact, resnet, resnet18"),
        (("--net", "compact", "--size", 50), "a multiple of 32"),
    ],
)
def test_a_bad_option_is_named(data, tmp_path, options, cause):
    assert cause in demur("train", data, "--out", tmp_path / "out", *options)


def test_another_tasks_model_is_neither_continued_nor_tuned(model, data, digits, tmp_path):
    refusal = demur("train", digits, "--out", tmp_path / "out", "--from", model.folder)
    assert "names a segmentation model, but this data is for classification" in refusal
    assert "is for segmentation" in demur("tune", model.folder, data)
