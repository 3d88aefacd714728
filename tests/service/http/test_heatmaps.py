"""`include=heatmap`. The toy models answer by how red an image is, so a red spot is the cause."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import demur
from demur.core.errors import LimitError
from demur.images import ImageLimits, Preprocessing, decode_mask, read_pixels
from demur.images.scaling import Scaling
from demur.runtime.heatmaps import CELLS, find_heatmap
from tests.support.elsewhere import SURE_SCORES, scores_bundle
from tests.support.review import ok, problem
from tests.support.tasks import UNSURE_MASK, findings_bundle, mask_bundle, number_bundle
from tests.support.toy import SURE, picture, toy_bundle

WITH_MAP = {"include": "heatmap"}
SIDE, SPOT = 64, 18


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    toy_bundle(store / "colours")
    toy_bundle(store / "mapped", with_map=True)
    findings_bundle(store / "findings")
    number_bundle(store / "sizes")
    mask_bundle(store / "cells")
    scores_bundle(store / "elsewhere")
    return store


@pytest.fixture
def store(models):
    return models


@pytest.fixture
def client(make_client):
    return make_client(default_model="colours")


def spotted(x, y):
    pixels = np.full((SIDE, SIDE, 3), (100, 90, 90), np.uint8)
    pixels[y : y + SPOT, x : x + SPOT] = 255, 0, 0
    return pixels


def peak(heatmap):
    """The middle of the hottest pixels, as x and y."""
    return np.argwhere(heatmap == heatmap.max()).mean(axis=0)[::-1]


@pytest.mark.parametrize(
    ("model", "answer"),
    [
        ("colours", lambda reply: reply.probabilities["red"]),
        ("mapped", lambda reply: reply.probabilities["red"]),
        ("findings", lambda reply: reply.probabilities["rust"]),
        ("sizes", lambda reply: reply.prediction.value),
    ],
)
def test_covering_the_hottest_tenth_moves_the_answer_more_than_a_random_tenth(
    models, model, answer
):
    """The map is made with the mean colour, and tried with a grey. A map turned over must fail."""
    predictor, rng = demur.load(models / model), np.random.default_rng(0)

    def move(pixels, covered):
        changed = np.where(covered[..., None], np.uint8(90), pixels)
        return abs(answer(predictor.predict(changed)) - answer(predictor.predict(pixels)))

    moves = []
    for x, y in rng.integers(0, SIDE - SPOT, (8, 2)):
        pixels = spotted(x, y)
        heatmap = decode_mask(predictor.predict(pixels, include=["heatmap"]).heatmap)
        # To within half of one of the model's 8 pixels.
        assert (abs(peak(heatmap) - (x + SPOT / 2, y + SPOT / 2)) < SPOT / 2 + SIDE / 16).all()
        hottest = heatmap > np.quantile(heatmap, 0.9)
        shifted = np.roll(hottest, rng.integers(SIDE, size=2), (0, 1))
        moves.append([move(pixels, each) for each in (hottest, shifted, hottest[::-1, ::-1])])
    by_map, by_chance, by_wrong_map = np.mean(moves, axis=0)
    assert by_map > 2 * by_chance
    assert by_map > 2 * by_wrong_map


@pytest.mark.parametrize("model", ["colours", "mapped"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_the_map_fits_the_upright_upload(models, model, orientation):
    """The JPEG is large enough for its decoder to reduce it."""
    predictor = demur.load(models / model)
    stored, exif, file = Image.new("RGB", (803, 501), (100, 90, 90)), Image.Exif(), io.BytesIO()
    stored.paste("red", (450, 70, 590, 210))
    exif[ExifTags.Base.Orientation] = orientation
    stored.save(file, "JPEG", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    spot = np.argwhere(upright[..., 0] > 200)[:, ::-1]
    reply = predictor.predict(file.getvalue())

    library = Scaling(library="timm", width=10, height=10, interpolation="bilinear")
    for form in ({}, {"resize": "pad"}, {"resize": "stretch"}, {"scaling": library}):
        pixels = read_pixels(file.getvalue(), Preprocessing(width=8, height=8, **form))
        with pytest.raises(StopIteration) as end:  # noqa: PT012
            turns = find_heatmap(predictor.source, predictor.task, pixels, reply)
            while True:
                next(turns)
        heatmap = decode_mask(end.value.value)
        assert heatmap.shape == upright.shape[:2]
        assert (spot.min(axis=0) < peak(heatmap)).all(), form
        assert (peak(heatmap) < spot.max(axis=0)).all(), form
        if not form:
            along = heatmap if heatmap.shape[1] == 803 else heatmap.T
            assert not along[:, :151].any()
            assert not along[:, -151:].any()


def test_an_image_in_which_nothing_matters_is_black(models):
    for size in ((1, 1), (3, 900), (40, 30)):
        reply = demur.load(models / "colours").predict(
            picture("red", size=size), include=["heatmap"]
        )
        assert decode_mask(reply.heatmap).shape == size[::-1]
        assert not decode_mask(reply.heatmap).any()


@pytest.mark.parametrize(("model", "more"), [("colours", 1 + CELLS**2), ("mapped", 1)])
def test_only_a_request_that_asks_pays(client, monkeypatch, model, more):
    source, runs = client.app.state.service.models.get(model).source, []
    begin = source.begin
    monkeypatch.setattr(source, "begin", lambda pixels: runs.append(len(pixels)) or begin(pixels))

    plain = ok(client.post("/v1/predict", content=SURE, params={"model": model}))
    assert "heatmap" not in plain
    assert runs == [1]
    asked = ok(client.post("/v1/predict", content=SURE, params={"model": model, **WITH_MAP}))
    assert sum(runs) == 2 + more
    assert max(runs) <= source.batch_size
    assert asked["probabilities"] == plain["probabilities"]


def test_a_batch_has_each_images_own_map_which_a_retry_gets_and_no_case_keeps(client, models):
    images = []
    for corner in ((2, 40), (40, 2)):
        images.append(io.BytesIO())
        Image.fromarray(spotted(*corner)).save(images[-1], "PNG")
    files = [("file", image.getvalue()) for image in images]
    files.insert(1, ("file", b"no image"))
    asked = {"files": files, "params": WITH_MAP, "headers": {"Idempotency-Key": "7f3a"}}
    results = ok(client.post("/v1/predict/batch", **asked))["results"]
    assert ok(client.post("/v1/predict/batch", **asked))["results"] == results

    for image, item in zip(images, results[::2], strict=True):
        alone = demur.load(models / "colours").predict(image.getvalue(), include=["heatmap"])
        assert item["result"]["heatmap"] == alone.heatmap
        case = ok(client.get(f"/v1/cases/{item['result']['referral']['case']}"))
        assert "heatmap" not in case["assessment"]


def test_a_mask_models_map_is_its_doubt(client):
    def predict(include):
        query = {"model": "cells", "include": include}
        return ok(client.post("/v1/predict", content=UNSURE_MASK, params=query))

    reply = predict("heatmap")
    assert reply["heatmap"] == predict("doubt")["maps"]["predictive_entropy"]
    assert "maps" not in reply


def test_a_model_that_runs_elsewhere_says_why_it_has_none(client):
    query = {"model": "elsewhere", **WITH_MAP}
    refusal = client.post("/v1/assess", json={"probabilities": SURE_SCORES}, params=query)
    assert problem(refusal) == (422, "model_takes_scores")
    assert "heatmap" in refusal.json()["detail"]


def test_the_limits_count_a_reduced_jpeg_at_its_full_size(make_client, models):
    large = picture("red", "JPEG", (2_000, 1_500))
    for limit, code in (("max_megapixels", "too_many_pixels"), ("max_reply_mb", "reply_too_large")):
        client = make_client(default_model="colours", **{limit: 0.1})
        ok(client.post("/v1/predict", content=large))
        assert problem(client.post("/v1/predict", content=large, params=WITH_MAP)) == (413, code)

    predictor = demur.load(models / "colours")
    predictor.limits = ImageLimits(megapixels=0.1)
    with pytest.raises(LimitError, match="2,000 by 1,500"):
        predictor.predict(large, include=["heatmap"])
