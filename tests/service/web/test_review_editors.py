"""The review page for masks and values."""

import io
import secrets

import httpx
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from demur import Client
from demur.images import encode_mask
from tests.support.pages import intercept_next, watched_page
from tests.support.review import ok, send
from tests.support.server import serving
from tests.support.tasks import (
    UNSURE_MASK,
    UNSURE_NUMBER,
    mask_bundle,
    number_bundle,
    square_mask,
)

HEIGHT, WIDTH = square_mask().shape


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    mask_bundle(store / "cells")
    number_bundle(store / "redness")
    with serving("--model-store", store) as server:
        yield server


@pytest.fixture
def api(server):
    with httpx.Client(base_url=server.url, timeout=30) as client:
        yield client


@pytest.fixture
def page(browser, server):
    with watched_page(browser, server.url) as page:
        page.on("dialog", lambda dialog: dialog.accept())
        yield page


def queue_up(page, api, *models):
    """Opens the page on a case of each model, in turn."""
    group, images = secrets.token_hex(4), {"cells": UNSURE_MASK, "redness": UNSURE_NUMBER}
    cases = [send(api, images[model], model=model, group=group) for model in models]
    page.goto(f"/review?group={group}")
    ready(page, cases[0])
    return cases


def ready(page, case):
    expect(page.locator("#work:visible")).to_have_attribute("data-case", case)
    expect(page.locator("[data-outcome=unusable]")).to_be_enabled()
    expect(page.locator("#review")).to_have_attribute("aria-busy", "false")


def press(page, *pressed):
    for key in pressed:
        page.keyboard.press(key)


def point_at(page, x, y):
    """At a pixel of the image as it is shown, whatever the overlay does."""
    box = page.locator("#stage img").bounding_box()
    scale = min(box["width"] / WIDTH, box["height"] / HEIGHT)
    page.mouse.move(
        box["x"] + box["width"] / 2 + scale * (x + 0.5 - WIDTH / 2),
        box["y"] + box["height"] / 2 + scale * (y + 0.5 - HEIGHT / 2),
    )


def drag(page, start, end, button="left"):
    point_at(page, *start)
    page.mouse.down(button=button)
    point_at(page, *end)
    page.mouse.up(button=button)


def stored_mask(api, case):
    with Client(str(api.base_url)) as client:
        return np.asarray(Image.open(io.BytesIO(client.mask(case))))


def verdict(api, case):
    return ok(api.get(f"/v1/cases/{case}"))["verdict"]


def test_a_mask_is_accepted_or_corrected_and_the_work_survives_failures(page, api):
    accepted, corrected, following = queue_up(page, api, "cells", "cells", "cells")
    expect(page.locator("#stage canvas")).to_have_count(2)
    # A key pressed twice must not accept a mask that nobody has looked at.
    expect(page.locator("#save")).to_be_disabled()
    press(page, "a", "Enter")
    ready(page, corrected)
    assert np.array_equal(stored_mask(api, accepted), square_mask())
    assert verdict(api, accepted)["opinion_seen"]

    expected = square_mask()
    press(page, "2")
    drag(page, (30, 30), (44, 30))
    expected[30, 30:45] = 1
    drag(page, (2, 2), (2, 30))
    press(page, "Control+z", "+", "1", "]")
    drag(page, (24, 20), (28, 23), "right")
    drag(page, (16, 14), (16, 14))
    expected[13:16, 15:18] = 0
    press(page, "Control+z", "Control+y", "Shift+ArrowRight", " ")
    expected[13:16, 17:20] = 0

    intercept_next(page, "**/verdict?*")
    press(page, "Enter")
    expect(page.locator("#error")).to_be_visible()
    page.reload()
    ready(page, corrected)
    expect(page.locator("#save-text")).to_have_text("Save corrections")
    press(page, "Enter")
    ready(page, following)
    assert np.array_equal(stored_mask(api, corrected), expected)

    press(page, "z")
    ready(page, corrected)
    assert verdict(api, corrected) is None
    press(page, "Enter")
    ready(page, following)
    assert np.array_equal(stored_mask(api, corrected), expected)


def test_a_mask_from_a_file_can_be_given_without_seeing_the_models(page, api):
    page.add_init_script("if (location.host) localStorage.firstMask = 'empty'")
    (case,) = queue_up(page, api, "cells")

    def upload(mask):
        image, buffer = Image.fromarray(mask), io.BytesIO()
        image.putpalette([0, 0, 0, 128, 0, 0])
        image.save(buffer, "PNG")
        file = {"name": "mask.png", "mimeType": "image/png", "buffer": buffer.getvalue()}
        page.locator("#mask-file").set_input_files(file)

    upload(square_mask((40, 48)))
    expect(page.locator("#error")).to_contain_text("40 by 48 pixels, but the image is 48 by 40")
    upload(1 - square_mask())
    page.get_by_role("button", name="Save corrections").click()
    expect(page.locator("#empty")).to_be_visible()
    assert np.array_equal(stored_mask(api, case), 1 - square_mask())
    assert not verdict(api, case)["opinion_seen"]


def test_a_value_is_typed_in_a_queue_that_mixes_tasks(page, api):
    first, cells, last = queue_up(page, api, "redness", "cells", "redness")
    page.keyboard.type("1,234.5")
    expect(page.locator("#value-problem")).to_be_visible()
    expect(page.locator("#save")).to_be_disabled()
    page.locator("#value").fill("-3,25")
    expect(page.locator("#save-text")).to_have_text("Save as -3.25")
    press(page, "Enter")
    ready(page, cells)
    expect(page.locator("#value")).to_be_hidden()
    press(page, "n", "Enter")
    ready(page, last)
    expect(page.locator("#stage canvas")).to_have_count(0)
    press(page, "Escape", "m")
    expect(page.locator("#opinion")).to_contain_text("Interval")
    ready(page, last)
    press(page, "0", "Enter")
    expect(page.locator("#empty")).to_be_visible()
    given = [verdict(api, case) for case in (first, last)]
    assert [(each["value"], each["opinion_seen"]) for each in given] == [(-3.25, False), (0, True)]
    assert verdict(api, cells)["outcome"] == "none_of_these"


def test_corrections_wait_while_another_reviewers_mask_is_shown(page, api):
    (case,) = queue_up(page, api, "cells")
    press(page, "2")
    drag(page, (30, 30), (30, 30))
    theirs = {"id": case, "mask": encode_mask(1 - square_mask())}
    ok(api.post("/v1/labels", json=theirs, params={"reviewer": "lab"}))
    press(page, "Enter")
    expect(page.locator("#standing")).to_contain_text("Already answered by lab")
    expect(page.locator("#mask-upload")).to_be_disabled()
    page.locator("#correct").click()
    ready(page, case)
    page.get_by_role("button", name="Save corrections").click()
    expect(page.locator("#empty")).to_be_visible()
    assert np.argwhere(stored_mask(api, case) != square_mask()).tolist() == [[30, 30]]
