import io
import re
import secrets
import sqlite3
import time
from contextlib import closing

import httpx
import numpy as np
import pytest
import tifffile
from playwright.sync_api import expect

from demur.access import keys
from demur.core.policy import PredictionSets
from demur.core.settings import Settings
from demur.storage.database import Database
from tests.support.pages import intercept_next, lose_next_reply, watched_page
from tests.support.review import (
    WEBHOOK_SECRET,
    answer,
    claim,
    eventually,
    ok,
    post,
    receiving,
    send,
)
from tests.support.server import serving_forked
from tests.support.toy import HIDDEN, SURE, UNSURE, picture, toy_bundle, toy_policy

MARKUP = '<img src=x onerror="document.title=1">'
MANY = (*(f"species {number}" for number in range(300)), "caterpillar", "Cât", MARKUP)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    toy_bundle(store / "colours")
    sets = PredictionSets(coverage=0.9, floors=(0.1, 0.1, 0.9))
    toy_bundle(store / "digits", classes=("0", "1", "2"), policies={"sets": toy_policy(sets=sets)})
    weights = np.random.default_rng(0).normal(0, 0.1, (HIDDEN, len(MANY))).astype(np.float32)
    weights[:, -1] = 0.2
    toy_bundle(store / "many", classes=MANY, weights=weights)
    return store


@pytest.fixture(scope="module")
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def server(models, receiver, data_dir):
    variables = {
        "DEMUR_DATA_DIR": str(data_dir),
        "DEMUR_DEFAULT_MODEL": "colours",
        "DEMUR_WEBHOOK_URL": receiver.url,
        "DEMUR_WEBHOOK_SECRET": WEBHOOK_SECRET,
        "DEMUR_AUDIT_RATE": "1",
    }
    with serving_forked("--model-store", models, **variables) as server:
        yield server


@pytest.fixture
def api(server):
    with httpx.Client(base_url=server.url, timeout=30) as client:
        yield client


@pytest.fixture
def group():
    return secrets.token_hex(4)


@pytest.fixture
def page(browser, server):
    with watched_page(browser, server.url) as page:
        page.add_init_script("if (location.host) localStorage.reviewer = 'me'")
        # The page polls only when a test says so, since a poll may replace a message.
        page.clock.install()
        page.clock.pause_at(time.time() + 3_600)
        yield page


def idle(page):
    expect(page.locator("#review")).to_have_attribute("aria-busy", "false")


def next_poll(page, seconds=3):
    idle(page)
    page.clock.fast_forward(seconds * 1_000)


def history(api, case):
    entries = ok(api.get(f"/v1/cases/{case}"))["history"]
    return [(entry["reviewer"], entry["label"] or entry["action"]) for entry in entries]


def showing(page, case):
    expect(page.locator("#work:visible")).to_have_attribute("data-case", case)
    idle(page)
    expect(page.locator("#stage img")).to_be_visible()


def press(page, *pressed):
    for key in pressed:
        page.keyboard.press(key)


def tab_to(page, target):
    for _ in range(40):
        if target.evaluate("element => element === document.activeElement"):
            return
        press(page, "Tab")
    pytest.fail("The keyboard cannot reach it.")


def verdict(api, case):
    return ok(api.get(f"/v1/cases/{case}"))["verdict"]


def test_a_studys_images_are_numbered_where_they_lie_and_captioned_on_request(page, api, group):
    files = [("file", image) for image in (SURE, picture((10, 10, 250)), SURE)]
    study = ok(api.post("/v1/predict/study", files=files, params={"group": group}))
    single = send(api, UNSURE, group=group)
    page.goto(f"/review?group={group}")
    showing(page, study["referral"]["case"])
    numbers = page.locator(".sheet text")
    expect(numbers).to_have_text(["1", "2", "3"])
    first, second, third = (each.bounding_box() for each in numbers.all())
    assert (first["y"], first["x"]) == pytest.approx((second["y"], third["x"]), abs=1)
    press(page, "m")
    expect(numbers).to_contain_text(["1 · red ", "2 · blue ", "3 · red "])
    idle(page)
    press(page, "s")
    showing(page, single)
    expect(numbers).to_have_count(0)


def test_the_opinion_hides_no_class_of_a_short_list(page, api, group):
    case = send(api, group=group)
    page.set_viewport_size({"width": 1280, "height": 500})
    page.goto(f"/review?group={group}")
    showing(page, case)
    press(page, "m")
    expect(page.locator("#opinion")).to_be_visible()
    assert page.locator("#labels").evaluate("list => list.scrollHeight - list.clientHeight") == 0


def test_from_upload_to_webhook_by_keyboard_alone(page, receiver, tmp_path):
    (tmp_path / "grey.png").write_bytes(UNSURE)
    page.goto("/")
    with page.expect_file_chooser() as chooser:
        tab_to(page, page.locator("input[type=file]"))
        press(page, "Space")
    chooser.value.set_files(tmp_path / "grey.png")
    link = page.get_by_role("link", name="Review this case")
    case = link.get_attribute("href").split("case=")[1][:32]
    tab_to(page, link)
    press(page, "Enter")
    showing(page, case)
    press(page, "2", "t")
    page.keyboard.type("suns 1")
    press(page, "Enter")
    sent = eventually(lambda: [m["data"] for m in receiver.messages if m["data"].get("id") == case])
    given = sent[0]["verdict"]
    assert (sent[0]["file"], given["label"], given["note"]) == ("grey.png", "green", "suns 1")
    assert given["opinion_seen"] is True


def test_answering_skipping_and_undoing(page, api, group):
    first, audit, third = (send(api, image, group=group) for image in (UNSURE, SURE, UNSURE))
    with page.expect_response(f"**/{audit}/preview*"):
        page.goto(f"/review?group={group}")
    showing(page, first)
    expect(page.locator("#left")).to_have_text("3 left")
    press(page, "Enter", "s")
    showing(page, audit)
    assert "%" not in page.locator("#work").inner_text()
    press(page, "3", "Enter", "Enter")
    showing(page, third)
    expect(page.locator("#left")).to_have_text("2 left")
    press(page, "z")
    showing(page, audit)
    assert verdict(api, audit) is None
    press(page, "1", "Enter")
    showing(page, third)
    press(page, "m")
    expect(page.locator("#opinion")).to_contain_text("%")
    page.get_by_role("button", name="Unusable").click()
    press(page, "Enter")
    page.get_by_role("button", name="Go through the skipped").click()
    showing(page, first)
    press(page, "n", "Enter")
    expect(page.locator("#left")).to_have_text("0 left")
    given = [verdict(api, case) for case in (first, audit, third)]
    assert [(each["outcome"], each["label"], each["opinion_seen"]) for each in given] == [
        *(("none_of_these", None, False), ("label", "red", False), ("unusable", None, True))
    ]


def test_a_past_verdict_is_found_and_corrected(page, api, group):
    audit = send(api, SURE, group=group, reference="tile 1")
    page.goto(f"/review?group={group}")
    showing(page, audit)
    press(page, "2", "Enter")
    expect(page.locator("#empty")).to_be_visible()
    page.goto(f"/review/cases?group={group}&state=closed")
    page.get_by_role("link", name="tile 1").click()
    showing(page, audit)
    expect(page.locator("#history")).to_contain_text("green")
    press(page, "1", "Enter")
    expect(page.locator("#done")).to_contain_text("saved as red")
    assert (verdict(api, audit)["action"], verdict(api, audit)["label"]) == ("correction", "red")


def test_many_classes_are_found_by_typing(page, api, group):
    cases = [send(api, model="many", group=group) for _ in range(2)]
    page.goto(f"/review?group={group}")
    for case, typed, more in zip(cases, ("cat", "ies 29"), ((), ("ArrowDown",)), strict=True):
        showing(page, case)
        page.keyboard.type(typed)
        press(page, *more, "Enter")
    expect(page.locator("#empty")).to_be_visible()
    assert [verdict(api, case)["label"] for case in cases] == ["Cât", "species 290"]


def test_zooming_fetches_the_whole_of_a_large_tiff(page, api, group):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, np.full((300, 3000), 2000, np.uint16))
    case = send(api, buffer.getvalue(), group=group)
    page.goto(f"/review?group={group}")
    showing(page, case)
    image = page.locator("#stage img")
    fitted = image.bounding_box()
    expect(image).to_have_js_property("naturalWidth", 2048)
    intercept_next(page, "**/cases/*/preview*")
    press(page, "+")
    expect(page.locator("#stage")).to_contain_text("the full image could not be loaded")
    press(page, "+", "ArrowRight")
    expect(image).to_have_js_property("naturalWidth", 3000)
    assert image.bounding_box()["width"] == pytest.approx(2.25 * fitted["width"])
    press(page, "f")
    assert image.bounding_box() == fitted
    expect(page.locator("#about")).to_contain_text(re.compile(r"\d\d:\d\d UTC"))


def test_a_failed_save_keeps_the_answer_and_a_lost_case_says_so(page, api, group):
    first, second, third = (send(api, group=group) for _ in range(3))
    page.goto(f"/review?group={group}")
    showing(page, first)
    intercept_next(page, "**/verdict*")
    press(page, "2", "Enter")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    next_poll(page)
    expect(page.get_by_role("alert")).to_contain_text("was not stored. Try again.")
    press(page, "Enter")
    showing(page, second)
    assert verdict(api, first)["label"] == "green"
    ok(api.delete(f"/v1/cases/{second}"))
    press(page, "1", "Enter")
    showing(page, third)
    expect(page.get_by_role("alert")).to_contain_text("was not saved")
    assert claim(api, group=group) is None
    page.goto("/monitor")
    assert eventually(lambda: claim(api, group=group)) == third


def test_going_back_to_a_skipped_case_does_not_overwrite_a_colleague(page, api, group):
    first, second = (send(api, group=group) for _ in range(2))
    page.goto(f"/review?group={group}")
    showing(page, first)
    press(page, "s")
    showing(page, second)
    ok(answer(api, first, "green", "ben"))
    press(page, "z")
    showing(page, first)
    expect(page.locator("#standing")).to_contain_text("Already answered by ben: green")
    press(page, "1", "Enter")
    idle(page)
    assert history(api, first) == [("ben", "green")]
    press(page, "c")
    page.get_by_role("button", name="red").click()
    page.get_by_role("button", name="Correct green to red").click()
    showing(page, second)
    assert history(api, first) == [("ben", "green"), ("me", "red")]


def test_undo_after_saving_the_same_verdict_changes_nothing(page, api, group):
    case = send(api, group=group)
    for label in ("red", "blue", "red", "blue", "green"):
        ok(answer(api, case, label, "me", note="as it was"))
    page.goto(f"/review?group={group}&case={case}")
    showing(page, case)
    expect(page.locator("#standing")).to_contain_text("by you: green")
    for width, height in ((768, 1024), (1280, 800)):
        page.set_viewport_size({"width": width, "height": height})
        expect(page.locator("#undo")).to_be_in_viewport(ratio=1)
    for entry in page.locator("#history li").all()[:4]:
        expect(entry).to_be_in_viewport(ratio=1)
    press(page, "2", "Enter")
    expect(page.locator("#empty")).to_be_visible()
    expect(page.locator("#done")).to_contain_text("unchanged")
    press(page, "z")
    showing(page, case)
    assert history(api, case)[4:] == [("me", "green")]


def test_a_held_or_deleted_case_is_never_replaced_by_another(page, api, group):
    held, other = (send(api, group=group) for _ in range(2))
    assert claim(api, "ben", group=group) == held
    page.goto(f"/review?group={group}&case={held}")
    page.reload()
    showing(page, held)
    expect(page.locator("#standing")).to_have_text("This case is with ben.")
    press(page, "1")
    expect(page.locator("#save")).to_be_disabled()
    ok(api.delete(f"/v1/cases/{held}"))
    page.reload()
    next_poll(page)
    expect(page.get_by_role("alert")).to_contain_text("no such case")
    expect(page.locator("#work")).to_be_hidden()
    assert claim(api, "ben", group=group) == other


def test_after_a_lost_reply_the_page_says_what_is_stored(page, api, group):
    first, second = (send(api, group=group) for _ in range(2))
    done = page.locator("#done")
    page.goto(f"/review?group={group}")
    showing(page, first)
    press(page, "2", "Enter")
    showing(page, second)
    lose_next_reply(page, "**/undo*")
    press(page, "z")
    expect(done).to_contain_text("not known yet")
    next_poll(page)
    expect(done).to_contain_text("no verdict is stored")
    expect(page.get_by_role("alert")).to_be_hidden()
    lose_next_reply(page, "**/verdict*")
    press(page, "3", "Enter")
    next_poll(page)
    expect(done).to_contain_text("stored as blue by me")
    press(page, "z")
    expect(done).to_contain_text("took back blue")
    assert history(api, first) == [("me", "green"), ("me", "undo")]
    assert history(api, second) == [("me", "blue"), ("me", "undo")]


def test_undo_leaves_a_case_with_the_colleague_who_has_it(page, api, group):
    case = send(api, group=group)
    page.goto(f"/review?group={group}")
    showing(page, case)
    press(page, "2", "Enter")
    expect(page.locator("#empty")).to_be_visible()
    claim(api, "ben", case=case)
    press(page, "z")
    expect(page.get_by_role("alert")).to_contain_text("not taken back. This case is with ben")
    ok(answer(api, case, "blue", "ben", revision=1))


def test_undo_tries_the_same_case_again_and_a_read_only_case_is_refreshed(page, api, group):
    first, second = (send(api, group=group) for _ in range(2))
    page.goto(f"/review?group={group}")
    for case in (first, second):
        showing(page, case)
        press(page, "2", "Enter")
    expect(page.locator("#empty")).to_be_visible()
    claim(api, "ben", case=second)
    for _ in range(2):
        idle(page)
        press(page, "z")
        expect(page.get_by_role("alert")).to_contain_text("This case is with ben")
    ok(post(api, f"{second}/release", "ben"))
    next_poll(page)
    expect(page.locator("#standing")).not_to_contain_text("ben")
    idle(page)
    press(page, "z")
    expect(page.locator("#done")).to_contain_text("took back green")
    assert (verdict(api, first)["label"], verdict(api, second)) == ("green", None)


def test_a_case_answered_while_its_lease_had_lapsed_becomes_read_only(page, api, group):
    case = send(api, group=group)
    page.goto(f"/review?group={group}")
    showing(page, case)
    press(page, "1")
    ok(post(api, f"{case}/release", "me"))
    ok(answer(api, case, "green", "ben"))
    next_poll(page, 120)
    expect(page.locator("#standing")).to_contain_text("Already answered by ben")
    expect(page.locator("#save")).to_be_disabled()


def test_no_class_is_accepted_for_an_image_that_failed_to_load(page, api, group):
    case = send(api, group=group)
    page.route("**/cases/*/preview*", lambda route: route.abort())
    page.goto(f"/review?group={group}")
    expect(page.locator("#stage")).to_contain_text("could not be loaded")
    press(page, "1", "n")
    expect(page.locator("#save")).to_be_disabled()
    press(page, "u", "Enter")
    assert eventually(lambda: verdict(api, case))["outcome"] == "unusable"


def test_a_case_sent_without_an_image_can_be_answered(page, api, group, data_dir):
    case = send(api, group=group, reference="slide 7, tile 12")
    with closing(sqlite3.connect(data_dir / "demur.sqlite3")) as database, database:
        database.execute("UPDATE originals SET image = x'' WHERE case_id = ?", [case])
    page.goto(f"/review?group={group}")
    expect(page.locator("#stage")).to_contain_text("No image was sent")
    expect(page.locator("#stage strong")).to_have_text("slide 7, tile 12")
    expect(page.locator("#original")).to_be_hidden()
    press(page, "2", "Enter")
    assert eventually(lambda: verdict(api, case))["label"] == "green"


def test_undo_keeps_the_next_draft_and_works_while_typing(page, api, group):
    first, second = (send(api, model="many", group=group) for _ in range(2))
    # As a tab that crashed would leave it.
    claim(api, "me", case=second)
    page.goto(f"/review?group={group}")
    showing(page, first)
    page.keyboard.type("cat\n")
    showing(page, second)
    page.keyboard.type("caterp")
    page.locator("#note").fill("legs")
    press(page, "Escape", "z")
    showing(page, first)
    press(page, "Escape", "s")
    showing(page, second)
    expect(page.locator("#note")).to_have_value("legs")
    page.get_by_role("button", name="Zoom in").click()
    press(page, "Enter")
    assert eventually(lambda: verdict(api, second))["label"] == "caterpillar"
    page.get_by_role("button", name="Go through the skipped").click()
    showing(page, first)
    expect(page.locator("#undo")).to_have_text("Undo Ctrl+Z", use_inner_text=True)
    press(page, "Control+z")
    showing(page, second)
    assert verdict(api, second) is None


def test_the_end_of_a_group_leads_to_each_models_counts(page, api, group):
    for model in ("colours", "many"):
        ok(answer(api, send(api, model=model, group=group), "unusable"))
    page.goto(f"/review?group={group[1:]}")
    expect(page.get_by_role("heading", name="No image has the group")).to_be_visible()
    page.goto(f"/review?group={group}")
    page.get_by_role("link", name="See this group's counts").click()
    expect(page.get_by_role("region", name="Group")).to_contain_text(["1 image:", "1 image:"])


def test_users_text_stays_text_and_every_page_fits_a_phone(page, api):
    files, tags = {"file": ("<b>.png", UNSURE)}, {"reference": MARKUP, "group": MARKUP}
    reply = api.post("/v1/predict", files=files, params=tags | {"model": "many"})
    case = ok(reply)["referral"]["case"]
    ok(answer(api, case, MARKUP, MARKUP, note=MARKUP))
    page.set_viewport_size({"width": 360, "height": 740})

    def check():
        assert page.locator('img[src="x"]').count() == 0
        assert MARKUP in page.locator("main").text_content()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.goto("/monitor")
    check()
    page.goto("/review/cases")
    page.get_by_role("link", name=MARKUP).last.click()
    expect(page.get_by_role("region", name="Group")).to_contain_text("1 labelled in review")
    check()
    page.get_by_role("link", name=MARKUP).first.click()
    showing(page, case)
    expect(page.locator("#history")).to_contain_text(f"“{MARKUP}”")
    check()


def test_the_monitor_sets_the_audits_beside_the_promise(page, api):
    send(api)
    for _ in range(4):
        audit = send(api, picture("blue"), policy="mean")
        for reviewer in ("first", "second"):
            ok(answer(api, audit, "green", reviewer))
    page.goto("/monitor?model=colours")
    policy = page.locator(".policy", has_text="mean")
    expect(policy).to_contain_text("4 of 4; 95% interval 39.8% to 100.0%")
    expect(policy).to_contain_text("No promise")
    # Another test has sent this server a study, which has figures of its own.
    calibrated = page.locator(".policy", has_text="risk-2", has_not_text="not as calibrated")
    expect(calibrated).to_contain_text("at most 2% of accepted")
    expect(page.locator(".plot svg")).to_have_count(2)


def test_the_api_page_runs_under_its_policy(page):
    page.clock.resume()
    page.goto("/docs")
    expect(page.get_by_text("Give or correct a verdict")).to_be_visible()
    page.get_by_role("link", name="Back to Demur").click()
    expect(page.get_by_role("heading", name="Classify an image")).to_be_visible()


def test_a_reviewer_signs_in_with_their_key(page, models, tmp_path):
    with closing(Database(Settings(data_dir=tmp_path))) as database:
        database.prepare()
        with database.writing() as connection:
            made = {role: keys.create(connection, role, role) for role in ("predict", "review")}
    with (
        serving_forked("--model-store", models / "colours", DEMUR_DATA_DIR=str(tmp_path)) as locked,
        httpx.Client(base_url=locked.url) as api,
    ):
        api.headers["authorization"] = f"Bearer {made['predict']}"
        case = send(api)
        page.goto(locked.url)
        page.get_by_label("Your key").fill(made["review"])
        press(page, "Enter")
        showing(page, case)
        press(page, "3", "Enter")
        assert eventually(lambda: verdict(api, case))["reviewer"] == "review"
        page.evaluate("sessionStorage['demur-results /'] = '{}'")
        page.context.clear_cookies()
        page.reload()
        page.get_by_label("Your key").fill(made["review"])
        press(page, "Enter")
        page.wait_for_url("**/review*")
        assert page.evaluate("sessionStorage['demur-results /']") == "{}"
        page.get_by_role("button", name="Sign out").click()
        page.wait_for_url("**/sign-in*")
        assert page.evaluate("sessionStorage.length") == 0
        page.goto(f"{locked.url}/monitor")
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_a_digit_key_chooses_the_class_of_that_name(page, api, group):
    case = send(api, model="digits", group=group)
    page.goto(f"/review?group={group}")
    showing(page, case)
    press(page, "1", "Enter")
    assert eventually(lambda: verdict(api, case))["label"] == "1"


def test_the_short_list_comes_only_with_the_opinion(page, api, group):
    first, second = (send(api, picture((130, 126, 127)), model="digits", group=group) for _ in "ab")
    page.goto(f"/review?group={group}")
    showing(page, first)
    assert "Short list" not in page.content()
    press(page, "m")
    expect(page.locator("#short-list strong")).to_have_text("1, 0")
    idle(page)
    press(page, "0", "Enter")
    showing(page, second)
    expect(page.locator("#short-list")).to_be_hidden()
    assert verdict(api, first)["opinion_seen"] is True


def test_a_dim_deep_image_is_stretched_and_its_window_can_be_set(page, api, group):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, np.array([[25, 150, 525]] * 2, np.uint16))
    deep, plain = (send(api, image, group=group) for image in (buffer.getvalue(), UNSURE))
    page.goto(f"/review?group={group}")
    showing(page, deep)

    def greys():
        return page.locator("#stage img").evaluate("""image => {
          const canvas = new OffscreenCanvas(3, 2).getContext("2d");
          canvas.drawImage(image, 0, 0);
          return [0, 1, 2].map(x => canvas.getImageData(x, 0, 1, 1).data[0]);
        }""")

    assert greys() == [0, 64, 255]
    press(page, "2")
    page.locator("#level").fill("125")
    page.locator("#window").fill("")
    press(page, "1", "2", "5", "Enter")
    eventually(lambda: greys() == [0, 178, 255])
    page.locator("#window").fill("")
    page.keyboard.type("250,1")
    eventually(lambda: greys() == [26, 153, 255])
    expect(page.locator("#save")).to_contain_text("Save as green")
    page.get_by_role("button", name="As the model saw it").click()
    eventually(lambda: greys() == [2, 9, 33])
    press(page, "Enter")
    showing(page, plain)
    expect(page.locator("#levels")).to_be_hidden()


def test_the_map_comes_on_request_and_a_late_one_stays_off_the_next_case(page, api, group):
    first, second = (
        send(api, picture((128, 126, 127), size=(n, 16)), group=group) for n in (24, 40)
    )
    page.goto(f"/review?group={group}")
    showing(page, first)
    heatmap, note, slow = page.locator("#stage .heatmap"), page.locator("#heatmap-note"), []
    intercept_next(page, "**/heatmap?*", lambda route: slow.append(route))
    press(page, "h")
    expect(note).to_contain_text("Making the map")
    expect(page.locator("#why")).to_contain_text("torn between")
    idle(page)
    with page.expect_event("requestfailed", lambda request: "/heatmap" in request.url):
        press(page, "1", "Enter")
    showing(page, second)
    slow[0].fulfill(body=SURE, content_type="image/png")
    expect(note).to_be_empty()
    expect(page.locator("#why")).to_be_hidden()
    assert ok(api.get(f"/v1/cases/{first}"))["verdict"]["opinion_seen"]

    intercept_next(page, "**/heatmap?*")
    press(page, "h")
    expect(note).to_contain_text("There is no map. The service cannot be reached.")
    expect(heatmap).to_have_count(0)
    press(page, "h")
    expect(heatmap).to_have_js_property("naturalWidth", 40)
    press(page, "+")
    assert heatmap.bounding_box() == page.get_by_alt_text("The image to review").bounding_box()
    press(page, "h")
    expect(heatmap).to_have_count(0)
