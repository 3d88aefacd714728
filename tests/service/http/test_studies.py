"""The images of a study get one answer, one case and one verdict."""

import csv
import io
import zipfile

import numpy as np
import pytest
from PIL import Image
from sqlalchemy import select

from demur.core.policy import StudyRule
from demur.images.studies import contact_sheet, side_on_sheet
from demur.review.tables import receipts
from tests.support.data import demur
from tests.support.review import answer, claim, ok, post, problem, review_of, stats
from tests.support.tasks import findings_bundle, mask_bundle, number_bundle
from tests.support.toy import SURE, UNSURE, picture, toy_bundle, toy_policy

BLUE = picture((10, 10, 250), "JPEG", (16, 32))
BY_ANY, BY_MEAN = StudyRule(combine="any", normal="red"), StudyRule(combine="mean")


@pytest.fixture
def store(tmp_path):
    policies = {
        "any": toy_policy(study=BY_ANY),
        "mean": toy_policy(study=BY_MEAN),
        "single": toy_policy(),
    }
    return toy_bundle(tmp_path / "store" / "colours", policies=policies).folder.parent


def send_study(client, images, headers=None, **query):
    files = [("file", (f"view-{number}", image)) for number, image in enumerate(images)]
    return client.post("/v1/predict/study", files=files, params=query, headers=headers)


def draws_of(client, image, **query):
    query |= {"include": "draws", "queue": False}
    return np.array(ok(client.post("/v1/predict", content=image, params=query))["draws"]["values"])


def test_one_defect_decides_by_any_and_is_outvoted_by_the_mean(client):
    # More images than the engine takes at once.
    images = [SURE] * 150 + [BLUE]
    sure, blue = (draws_of(client, image) for image in (SURE, BLUE))
    by_any = ok(send_study(client, images, policy="any", include="draws"))
    by_mean = ok(send_study(client, images, policy="mean", include="draws"))

    assert by_any["draws"]["values"] == pytest.approx(blue)
    assert by_mean["draws"]["values"] == pytest.approx((150 * sure + blue) / 151)
    assert [reply["prediction"]["label"] for reply in (by_any, by_mean)] == ["blue", "red"]
    assert not by_any["referral"]["refer"]
    assert by_any["referral"]["guarantee"]
    last = by_any["images"][-1]
    assert (len(by_any["images"]), last["file"]) == (151, "view-150")
    assert list(last["probabilities"].values()) == pytest.approx(blue.mean(axis=0))
    assert "referral" not in last
    assert stats(client)["images"] == 2


def test_a_policy_for_the_other_unit_refers_and_promises_nothing(client):
    study = ok(send_study(client, [SURE, SURE], policy="single"))
    single = ok(client.post("/v1/predict", content=SURE, params={"policy": "any"}))
    for referral in (study["referral"], single["referral"]):
        assert (referral["reasons"], referral["guarantee"]) == (["other_unit"], None)
        assert referral["case"]


def test_a_referred_study_is_one_case_with_all_its_images(make_client, database_url, tmp_path):
    client, images = make_client(database=database_url), [SURE, UNSURE, picture((250, 30, 30))]
    key = {"Idempotency-Key": "one"}
    reply = ok(send_study(client, images, key, reference="part-7", include="heatmap"))
    assert ok(send_study(client, images, key, reference="part-7", include="heatmap")) == reply
    assert all(image["heatmap"] for image in reply["images"])
    (case,) = ok(client.get("/v1/cases"))["items"]
    assert (case["id"], case["study_size"]) == (reply["referral"]["case"], 3)
    assert not any("heatmap" in image for image in case["assessment"]["images"])

    archive = zipfile.ZipFile(io.BytesIO(client.get(f"/v1/cases/{case['id']}/image").content))
    assert [archive.read(name) for name in archive.namelist()] == images
    sheet = Image.open(io.BytesIO(client.get(f"/v1/cases/{case['id']}/preview").content))
    colours = {colour: count for count, colour in sheet.getcolors()}
    assert [colours[each] for each in [(250, 10, 10), (128, 126, 127), (250, 30, 30)]] == [384] * 3
    overlay = Image.open(io.BytesIO(client.post(f"/review/cases/{case['id']}/heatmap").content))
    assert overlay.size == sheet.size
    assert "images" not in ok(post(client, f"{case['id']}/opinion"))

    assert claim(client) == case["id"]
    ok(answer(client, case["id"], "green"))
    assert claim(client, "b") is None
    assert demur("cases", "export", "--out", tmp_path / "out", "--database", database_url) is None
    with (tmp_path / "out" / "labels.csv").open(encoding="utf-8-sig") as table:
        rows = list(csv.DictReader(table))
    assert [(tmp_path / "out" / row["path"]).read_bytes() for row in rows] == images
    assert {(row["label"], row["study"]) for row in rows} == {("green", case["id"])}


def test_a_study_with_an_unreadable_image_is_refused_whole(client):
    response = send_study(client, [SURE, b"no image"])
    assert response.status_code == 415
    assert response.json()["detail"].startswith("Image 2 of the study: ")
    assert stats(client)["images"] == 0


def test_a_key_that_was_used_for_a_batch_does_not_give_its_reply_to_a_study(client):
    key = {"Idempotency-Key": "one"}
    ok(client.post("/v1/predict/batch", files=[("file", ("view-0", SURE))], headers=key))
    assert problem(send_study(client, [SURE], key)) == (422, "idempotency_key_reused")


def test_a_stored_reply_names_no_file_since_it_may_outlive_its_answer(make_client):
    client, key = make_client(label_days=0), {"Idempotency-Key": "one"}
    reply = ok(send_study(client, [SURE], key, group="G"))
    assert ok(send_study(client, [SURE], key, group="G")) == reply
    assert reply["images"][0]["file"] == "view-0"
    ok(client.delete("/v1/groups/G"))
    with review_of(client).database.reading() as connection:
        (stored,) = connection.scalars(select(receipts.c.assessments))
    assert (reply["id"] in stored, "view-0" in stored) == (True, False)


def test_findings_add_up_and_numbers_average_but_masks_take_no_study(make_client, store):
    for make, name in ((findings_bundle, "found"), (number_bundle, "value"), (mask_bundle, "mask")):
        make(store / name)
    client = make_client(default_model="colours")
    found = ok(send_study(client, [SURE, BLUE], model="found"))
    assert [len(each["labels"]) for each in (*found["images"], found)] == [1, 1, 2]
    captions = ok(post(client, f"{found['referral']['case']}/opinion"))["captions"]
    assert [[each.split()[0]] for each in captions] == [each["labels"] for each in found["images"]]
    value = ok(send_study(client, [SURE, BLUE], model="value"))
    values = [image["prediction"]["value"] for image in value["images"]]
    assert value["prediction"]["value"] == pytest.approx(np.mean(values))
    captions = ok(post(client, f"{value['referral']['case']}/opinion"))["captions"]
    assert list(map(float, captions)) == pytest.approx(values, rel=1e-3)
    assert problem(send_study(client, [SURE], model="mask")) == (422, "wrong_task")


@pytest.mark.parametrize("size", [(3000, 1000), (1000, 3000), (2500, 2500)])
@pytest.mark.parametrize("count", [2, 3, 7])
def test_a_reduced_sheet_fills_the_side_by_which_the_page_knows_to_fetch_more(size, count):
    picture = Image.new("L", size)
    picture.thumbnail([side_on_sheet(count, 200)] * 2, Image.Resampling.NEAREST)
    assert max(contact_sheet([picture] * count, 200).size) == 200
