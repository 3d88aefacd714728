import io
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import entropy

import demur
from demur.bundles import REFERENCE
from demur.core.policy import SIX_SCORES
from demur.images import IGNORED, Preprocessing, decode_mask, encode_mask
from demur.images.preprocessing import cut_tiles
from demur.tasks import REPLIES, open_task
from demur.tasks.segmentation.dice import MaskSums
from demur.tasks.task import Sampled, summarise
from demur_training.writing import add_file, add_reference
from tests.support.tasks import SURE_MASK, UNSURE_MASK, mask_bundle, square, square_mask

EVERYTHING = ("mask", "maps")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return demur.load(mask_bundle(tmp_path_factory.mktemp("store") / "cells").folder)


def blobs(height, width, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 9, width // 9), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def test_a_clear_image_is_accepted_and_a_faint_one_referred(model):
    sure, unsure = (model.predict(image, include=["mask"]) for image in (SURE_MASK, UNSURE_MASK))
    assert (decode_mask(sure.mask) == square_mask()).all()
    assert sure.areas["cell"] == pytest.approx(square_mask().mean())
    assert (sure.referral.refer, unsure.referral.reasons) == (False, ("uncertain",))
    assert sure.maps is None
    assert REPLIES.validate_json(sure.model_dump_json()) == sure
    assert "mask" not in sure.only(()).model_dump()


def test_the_mask_has_the_size_and_orientation_of_the_upright_upload(model):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    upright = Image.open(io.BytesIO(square(255, (51, 37))))
    upright.transpose(Image.Transpose.ROTATE_90).save(buffer, "JPEG", exif=exif, quality=95)
    reply = model.predict(buffer.getvalue(), include=EVERYTHING)
    assert (reply.width, reply.height) == (51, 37)
    assert (decode_mask(reply.mask) == square_mask((51, 37))).all()
    assert {decode_mask(grey).shape for grey in reply.maps.values()} == {(37, 51)}


@pytest.mark.parametrize("fixed", [False, True])
def test_the_cores_of_tiles_cover_an_image_once_and_keep_their_margin(fixed):
    random = np.random.default_rng(1)
    form = Preprocessing(width=100, height=96, tile_margin=17, fixed_tiles=fixed)
    for height, width in [(1, 1), (96, 100), (97, 101), *random.integers(1, 400, (40, 2))]:
        image, seen = (
            random.integers(0, 256, (height, width, 1), np.uint8),
            np.zeros((height, width)),
        )
        for tile in cut_tiles(image, form):
            core = image[tile.rows, tile.columns]
            seen[tile.rows, tile.columns] += 1
            assert (
                tile.pixels[tile.top :, tile.left :][: len(core), : core.shape[1]] == core
            ).all()
            assert tile.top == 17 * (tile.rows.start > 0)
            assert tile.rows.stop == height or tile.top + len(core) + 17 <= 96
            assert not fixed or tile.pixels.shape == (96, 100, 1)
        assert (seen == 1).all()


@pytest.mark.parametrize(("margin", "seamless"), [(16, True), (0, False)])
def test_tiles_leave_no_seams(tmp_path, margin, seamless):
    network = {"stride": 4, "reach": 15}
    whole = demur.load(mask_bundle(tmp_path / "whole", tile=512, **network).folder)
    tiled = demur.load(mask_bundle(tmp_path / "tiled", tile=96, margin=margin, **network).folder)
    one, other = (each.predict(blobs(203, 301), include=EVERYTHING) for each in (whole, tiled))
    greys = [decode_mask(each.maps["predictive_entropy"]).astype(int) for each in (one, other)]
    assert (np.abs(greys[0] - greys[1]).max() <= 1) == seamless
    assert ((decode_mask(one.mask) != decode_mask(other.mask)).sum() <= 1) == seamless
    if seamless:
        assert dict(other.uncertainty) == pytest.approx(dict(one.uncertainty), rel=1e-4)
        assert other.referral.value == pytest.approx(one.referral.value, rel=1e-4)


def sampled(logits, size, chunk=3):
    """What the task makes of a network that gives (T, K, h, w) logits for an image of that size."""
    task = open_task("segmentation", [f"class {k}" for k in range(logits.shape[1])], 0.8)

    def fold(pixels):
        totals = task.totals(1)
        for start in range(0, len(logits), chunk):
            totals.add(np.arange(1), task.to_draws(logits[None, start : start + chunk]))
        return Sampled(totals.summary(), totals.counts, np.empty((1, 0)), None)

    form = Preprocessing(width=64, height=64, tile_margin=0)
    (step,) = task.sample([np.zeros((*size, 3), np.uint8)], form, fold, ["maps"])
    return task, step


def test_each_pixel_has_the_scores_that_a_classifier_would_give_it():
    logits = np.random.default_rng(2).normal(0, 3, (10, 4, 32, 32)).astype(np.float32)
    task, step = sampled(logits, (20, 30))
    classifier = open_task("classification", task.classes)
    pixels = classifier.to_draws(logits[..., :20, :30].reshape(10, 4, -1).transpose(2, 0, 1))
    expected = summarise(classifier, pixels)
    assert (decode_mask(step.summary.predicted[0]).ravel() == expected.predicted).all()
    assert expected.scores["predictive_entropy"] == pytest.approx(entropy(pixels.mean(1), axis=1))
    for name in SIX_SCORES:
        white = task.map_ranges[name]
        assert step.summary.scores[name][0] == pytest.approx(expected.scores[name].mean(), rel=1e-5)
        assert step.maps[name].ravel() / 255 == pytest.approx(
            expected.scores[name] / white, abs=2e-3
        )


def test_a_coarse_grid_is_enlarged_as_torch_enlarges_logits():
    logits = np.random.default_rng(3).normal(0, 3, (1, 3, 8, 16)).astype(np.float32)
    enlarged = torch.nn.functional.interpolate(torch.tensor(logits), (32, 64), mode="bilinear")
    mask = decode_mask(sampled(logits, (30, 61))[1].summary.predicted[0])
    assert (mask == enlarged[0].argmax(0).numpy()[:30, :61]).all()


def test_one_pixel_that_is_no_number_leaves_no_score():
    logits = np.zeros((4, 2, 32, 32), np.float32)
    logits[2, 1, 5, 5] = np.nan
    assert np.isnan(list(sampled(logits, (32, 32))[1].summary.scores.values())).all()


def test_memory_does_not_grow_with_the_draws(model):
    def peak(samples):
        tracemalloc.start()
        model.predict(blobs(250, 250), samples=samples)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(192) < 1.2 * peak(64)


@pytest.mark.parametrize(
    ("classes", "answer", "truth", "dice"),
    [
        (("background", "cell"), [1, 1, 1, 0, 0], [1, 1, 0, 0, 0], 0.8),
        (("Background", "cell"), [0, 0], [0, 0], 1),
        (("background", "cell"), [0, 1], [0, 0], 0),
        (("background", "cell"), [1, 1, 1], [1, IGNORED, IGNORED], 1),
        (("road", "sky", "car"), [0, 0, 1, 1], [0, 1, 1, 1], (2 / 3 + 4 / 5) / 2),
    ],
)
def test_dice_and_what_is_wrong(classes, answer, truth, dice):
    task, masks = open_task("segmentation", classes, 0.8), np.uint8([[answer], [truth]])
    assert task.dice(*masks) == pytest.approx(dice)
    assert task.is_wrong(*map(encode_mask, masks)) == (dice < 0.8)


def test_the_expected_dice_is_that_of_truths_drawn_from_the_probabilities():
    random = np.random.default_rng(4)
    task = open_task("segmentation", ("background", "a", "b"), 0.8)
    probabilities = random.dirichlet([0.5, 0.2, 0.1], (40, 40)).transpose(2, 0, 1)
    mask, sums = probabilities.argmax(0).astype(np.uint8), MaskSums(np.array([False, True, True]))
    sums.add(probabilities, mask)
    truths = (random.random((200, 1, 40, 40)) > probabilities.cumsum(0)).sum(1).astype(np.uint8)
    simulated = np.mean([task.dice(mask, truth) for truth in truths])
    assert sums.expected_dice() == pytest.approx(simulated, abs=0.005)


def test_an_empty_image_is_not_doubted_for_being_empty(model):
    assert model.predict(square(0)).referral.value < 0.01


def test_another_tasks_extra_is_refused(model):
    with pytest.raises(demur.OptionError, match="segmentation reply cannot include 'draws'"):
        model.predict(SURE_MASK, include_draws=True)


def test_the_reference_of_a_large_fixed_tile_is_small_and_still_checked(tmp_path):
    bundle = add_reference(mask_bundle(tmp_path / "large", tile=384, fixed_tiles=True, policies={}))
    assert len(bundle.read(REFERENCE)) < 300_000
    assert demur.load(bundle.folder).predict(SURE_MASK).width == 48
    changed = io.BytesIO()
    np.save(changed, np.load(bundle.folder / REFERENCE) + 0.01)
    with pytest.raises(demur.BundleError, match="differ from"):
        demur.load(add_file(bundle, REFERENCE, changed.getvalue()).folder)
