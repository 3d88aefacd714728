"""Masks and numbers on the upload page."""

import csv
from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from demur.tasks.regression.evidence import NumberLine
from tests.support.pages import watched_page
from tests.support.server import serving_forked
from tests.support.tasks import (
    SURE_MASK,
    UNSURE_NUMBER,
    mask_bundle,
    number_bundle,
    square,
    square_mask,
)

# The opacity of each layer at a point given in shares of the picture's sides.
OPACITIES = """([x, y]) => [...document.querySelectorAll(".overlay-layers canvas")].map((layer) =>
  layer.getContext("2d").getImageData(x * layer.width, y * layer.height, 1, 1).data[3])"""
INSIDE, OUTSIDE = [0.3, 0.35], [0.8, 0.8]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    mask_bundle(store / "nuclei")
    number_bundle(store / "sizes")
    with serving_forked("--model-store", store) as server:
        yield server.url


@pytest.fixture
def page(browser, url):
    with watched_page(browser, url) as page:
        yield page


def upload(page, name, content):
    file = {"name": name, "mimeType": "image/png", "buffer": content}
    page.locator("[type=file]").set_input_files(file)


def wait_for_layers(page, width):
    for layer in range(2):
        expect(page.locator("canvas").nth(layer)).to_have_js_property("width", width)


def downloaded(page, name):
    with page.expect_download() as download:
        page.get_by_text(name).click()
    return download.value.path()


def test_the_mask_and_its_doubt_lie_over_the_picture_and_outlast_a_reload(page):
    page.goto("/?model=nuclei")
    upload(page, "sure.png", SURE_MASK)
    expect(page.locator(".card.accepted h2")).to_have_text("cell, 10.0% of the image")
    wait_for_layers(page, 48)
    mask, doubt = page.evaluate(OPACITIES, INSIDE)
    assert (mask > 0, doubt) == (True, 0)

    upload(page, "wide.png", square(135, (1440, 200)))
    expect(page.locator(".card.referred")).to_contain_text("expected_loss")
    page.reload()
    wait_for_layers(page, 720)
    assert min(page.evaluate(OPACITIES, INSIDE)) > 50
    assert page.evaluate(OPACITIES, OUTSIDE) == [0, 0]
    assert page.locator(".stage img").bounding_box() == page.locator("canvas").last.bounding_box()
    page.get_by_label("Doubtful regions").uncheck()
    expect(page.locator("canvas:visible")).to_have_count(1)
    whole = Image.open(downloaded(page, "Download the mask"))
    assert (np.asarray(whole) == square_mask((1440, 200))).all()
    assert np.asarray(whole.convert("RGB")).max() >= 128

    upload(page, "sure.png", square(255, (40, 48)))
    with ZipFile(downloaded(page, "Download 3 masks")) as archive:
        masks = {name: np.asarray(Image.open(archive.open(name))) for name in archive.namelist()}
    assert list(masks) == ["sure_mask.png", "wide_mask.png", "sure_mask (2).png"]
    for mask, size in zip(masks.values(), [(40, 48), (1440, 200), (48, 40)], strict=True):
        assert np.array_equal(mask, square_mask(size))


def test_a_number_and_another_models_sample_share_one_table(page):
    page.goto("/?model=sizes")
    upload(page, "blue.png", UNSURE_NUMBER)
    expect(page.locator(".card.referred")).to_contain_text("90% of intervals hold the true value")
    page.get_by_role("button", name="Nuclei").click()
    expect(page.locator(".card")).to_contain_text("Model nuclei")
    with downloaded(page, "Download CSV").open(encoding="utf-8-sig", newline="") as file:
        sample, number = csv.DictReader(file)
    assert (sample["file"], sample["prediction"]) == ("nuclei.jpg", "")
    low, value, high = (
        float(number[key]) for key in ("interval_low", "prediction", "interval_high")
    )
    assert low < value == pytest.approx(4, abs=0.5)
    assert value < high
    page.get_by_role("link", name="nuclei", exact=True).click()
    expect(page.locator("[name=sample]")).to_have_text(["Nuclei"])
    expect(page.locator("#no-such-policy")).to_have_count(0)


@pytest.mark.parametrize(
    ("value", "reach", "shown"),
    [(0.31415, 0.2, "0.314"), (1987.654, 0.5, "1,987.65"), (0, 1, "0"), (-123456, 9e4, "-123,000")],
)
def test_a_value_has_the_digits_that_its_interval_calls_for(value, reach, shown):
    assert NumberLine(None, True, None, reach).text(value) == shown
