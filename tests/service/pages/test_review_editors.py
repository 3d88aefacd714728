"""The review page for masks, values and findings."""

import io
import secrets

import httpx
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from demur import Client
from demur.images import encode_mask
from tests.support.data import demur
from tests.support.detectors import spots, write_detector
from tests.support.pages import intercept_next, watched_page
from tests.support.review import ok, post, send
from tests.support.server import serving_forked
from tests.support.tasks import (
    UNSURE_MASK,
    UNSURE_NUMBER,
    findings_bundle,
    mask_bundle,
    number_bundle,
    square_mask,
)
from tests.support.toy import UNSURE

HEIGHT, WIDTH = square_mask().shape


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    mask_bundle(store / "cells")
    number_bundle(store / "redness")
    findings_bundle(store / "roof", classes=[f"fault {letter}" for letter in "abcdefghijkl"])
    detector = write_detector(
        tmp_path_factory.mktemp("yolo") / "yolo.onnx", names=["<b>", "g", "b"]
    )
    assert demur("import", detector, "--out", store / "spots") is None
    return store


@pytest.fixture(scope="module")
def server(store):
    with serving_forked("--model-store", store) as server:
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
    group = secrets.token_hex(4)
    images = {"cells": UNSURE_MASK, "redness": UNSURE_NUMBER, "roof": UNSURE}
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
    theirs = {"mask": encode_mask(1 - square_mask())}
    holder = page.evaluate("localStorage.reviewer")
    ok(api.post(f"/v1/cases/{case}/release", params={"reviewer": holder}))
    ok(api.post(f"/v1/cases/{case}/verdict", json=theirs, params={"reviewer": "lab"}))
    press(page, "Enter")
    expect(page.locator("#standing")).to_contain_text("Already answered by lab")
    expect(page.locator("#mask-upload")).to_be_disabled()
    page.locator("#correct").click()
    ready(page, case)
    expect(page.locator("#save")).to_be_disabled()
    page.get_by_role("button", name="Bring back my unsaved mask").click()
    page.get_by_role("button", name="Save corrections").click()
    expect(page.locator("#empty")).to_be_visible()
    assert np.argwhere(stored_mask(api, case) != square_mask()).tolist() == [[30, 30]]


def keep_the_mask(page):
    press(page, "a")
    expect(page.locator("#save-text")).to_have_text("Keep this mask")
    press(page, "Enter")
    expect(page.locator("#empty")).to_be_visible()


def test_a_colleagues_correction_is_what_undo_and_correct_show(page, api):
    (case,) = queue_up(page, api, "cells")
    press(page, "a", "Enter")
    expect(page.locator("#empty")).to_be_visible()
    theirs = 1 - square_mask()
    ok(post(api, f"{case}/verdict", "ben", mask=encode_mask(theirs)))
    page.locator("#undo").click()
    expect(page.locator("#error")).to_contain_text("corrected by ben")
    expect(page.locator("#history a")).to_have_count(2)
    for link, mask in zip(page.locator("#history a").all(), (theirs, square_mask()), strict=True):
        with page.expect_download() as download:
            link.click()
        image = Image.open(download.value.path())
        assert np.array_equal(image, mask)
        assert np.asarray(image.convert("RGB")).max() >= 128
    page.locator("#correct").click()
    ready(page, case)
    keep_the_mask(page)
    assert np.array_equal(stored_mask(api, case), theirs)


def test_a_saved_mask_comes_back_as_saved_and_its_ignored_pixels_stay_so(page, api):
    group, mask = secrets.token_hex(4), np.zeros_like(square_mask())
    case = send(api, UNSURE_MASK, model="cells", group=group)
    mask[:5], mask[30, 30] = 255, 1
    ok(post(api, f"{case}/verdict", "me", mask=encode_mask(mask)))
    page.add_init_script("if (location.host) localStorage.reviewer = 'me'")

    def reopen():
        page.goto(f"/review?group={group}&case={case}")
        ready(page, case)

    reopen()
    press(page, "2")
    drag(page, (10, 20), (20, 20))
    press(page, "s")
    expect(page.locator("#empty")).to_be_visible()
    reopen()
    keep_the_mask(page)
    assert np.array_equal(stored_mask(api, case), mask)

    reopen()
    press(page, "1")
    drag(page, (30, 30), (30, 30))
    page.reload()
    ready(page, case)
    page.get_by_role("button", name="Bring back my unsaved mask").click()
    page.get_by_role("button", name="Save corrections").click()
    expect(page.locator("#empty")).to_be_visible()
    reopen()
    keep_the_mask(page)
    mask[30, 30] = 0
    assert np.array_equal(stored_mask(api, case), mask)


def test_a_hidden_mask_cannot_be_saved(page, api):
    queue_up(page, api, "cells")
    press(page, "a", "o")
    expect(page.locator("#save")).to_be_disabled()
    press(page, "a")
    expect(page.get_by_label("Mask", exact=True)).to_be_checked()
    expect(page.locator("#save-text")).to_have_text("Save the model's mask")


def test_a_case_of_the_random_share_opens_without_the_models_mask(browser, store):
    with (
        serving_forked("--model-store", store / "cells", DEMUR_AUDIT_RATE="1") as server,
        httpx.Client(base_url=server.url, timeout=30) as api,
        watched_page(browser, server.url) as page,
    ):
        unseen, asked = queue_up(page, api, "cells", "cells")
        expect(page.locator("#blind")).to_contain_text("the mask starts empty")
        press(page, "a")
        page.get_by_role("button", name="Save an empty mask").click()
        ready(page, asked)
        press(page, "r")
        page.get_by_role("button", name="Save corrections").click()
        expect(page.locator("#empty")).to_be_visible()
        assert [verdict(api, case)["opinion_seen"] for case in (unseen, asked)] == [False, True]
        assert not stored_mask(api, unseen).any()
        assert np.array_equal(stored_mask(api, asked), square_mask())


def test_a_value_is_what_was_typed_wherever_the_focus_went(page, api):
    first, second = queue_up(page, api, "redness", "redness")
    field = page.locator("#value")
    for before, control, after in [
        ("12", "#stage", ".5"),
        ("12", "#zoom-in", ",5"),
        ("", "#zoom-fit", "-3.5"),
        ("1", "#stage", "e-3"),
    ]:
        field.fill(before)
        page.locator(control).click()
        page.keyboard.type(after)
        expect(field).to_have_value(before + after)
    field.fill("1,234")
    expect(page.locator("#save")).to_be_disabled()
    page.locator("#note").fill("blurred")
    field.fill("12.5")
    page.reload()
    ready(page, first)
    page.get_by_role("button", name="Change the sign").click()
    press(page, "Enter")
    ready(page, second)
    assert (verdict(api, first)["value"], verdict(api, first)["note"]) == (-12.5, "blurred")
    page.locator("#undo").click()
    ready(page, first)
    expect(field).to_have_value("-12.5")
    page.keyboard.type("7\n")
    ready(page, second)
    assert verdict(api, first)["value"] == 7


def test_findings_are_ticked_by_number_and_by_name(page, api):
    first, second = queue_up(page, api, "roof", "roof")
    press(page, "2", "2")
    expect(page.locator("#save")).to_be_disabled()
    press(page, "0", "1", "/")
    page.keyboard.type("lt l")
    press(page, "Enter")
    expect(page.locator("#save-text")).to_have_text("Save as fault a, fault j, fault l")
    page.reload()
    ready(page, first)
    expect(page.locator('#findings [aria-pressed="true"]')).to_have_count(3)
    press(page, "Enter")
    ready(page, second)
    expect(page.locator("#save")).to_be_disabled()
    press(page, "3", "x", "Enter")
    expect(page.locator("#done")).to_contain_text("saved as no findings")
    given = [verdict(api, case)["labels"] for case in (first, second)]
    assert given == [["fault a", "fault j", "fault l"], []]
    press(page, "z")
    ready(page, second)
    press(page, "z")
    ready(page, first)
    expect(page.locator('#findings [aria-pressed="true"]')).to_have_count(3)
    press(page, "m")
    expect(page.locator("#opinion")).to_contain_text("fault a")


def assert_box_lies_at(frame, expected, size):
    """In the upload's pixels, by where the browser has drawn the picture and the box."""
    picture, box = frame.locator("img").first.bounding_box(), frame.locator("rect").bounding_box()
    scale = min(picture["width"] / size[0], picture["height"] / size[1])
    found = []
    for start, side, length in zip("xy", ("width", "height"), size, strict=True):
        origin = picture[start] + (picture[side] - scale * length) / 2
        found.append((np.array([0, box[side]]) + box[start] - origin) / scale)
    # The outline is two of the screen's pixels wide.
    assert np.abs(np.transpose(found).ravel() - expected).max() * scale <= 2


def test_boxes_are_drawn_on_upload_and_for_a_reviewer_only_with_the_opinion(page, api):
    file, size, expected = io.BytesIO(), (32, 24), [4, 4, 32, 16]
    spots(size, (0, 16, 8, 255)).save(file, "PNG")
    group = secrets.token_hex(4)
    with Client(str(api.base_url)) as client:
        replies = [client.predict(file.getvalue(), model="spots", group=group) for _ in range(2)]
    assert [(box.label, list(box.box)) for box in replies[0].boxes] == [("<b>", expected)]
    first, second = (reply.referral.case for reply in replies)

    page.goto(f"/review?group={group}")
    ready(page, first)
    expect(page.locator("svg.boxes")).to_have_count(0)
    press(page, "m")
    expect(page.locator("svg.boxes text")).to_have_text("<b>")
    press(page, "+", "ArrowRight")
    assert_box_lies_at(page.locator("#stage"), expected, size)
    press(page, "1", "Enter")
    ready(page, second)
    expect(page.locator("svg.boxes")).to_have_count(0)

    page.goto("/?model=spots")
    upload = {"name": "spot.png", "mimeType": "image/png", "buffer": file.getvalue()}
    page.locator("input[type=file]").first.set_input_files(upload)
    expect(page.locator("svg.boxes text")).to_have_text("<b>")
    assert_box_lies_at(page.locator("figure:has(svg.boxes)"), expected, size)
