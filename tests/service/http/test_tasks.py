"""Masks and numbers over HTTP: /v1/predict, its batch form and /v2."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image
from sqlalchemy import select

import demur
from demur.core.policy import SIX_SCORES
from demur.review.tables import originals, receipts
from demur.serving.capacity import Reservation
from tests.support.familiar import familiar_bundle
from tests.support.review import answer, ok, problem
from tests.support.server import metric
from tests.support.tasks import (
    SURE_MASK,
    SURE_NUMBER,
    UNSURE_MASK,
    UNSURE_NUMBER,
    mask_bundle,
    number_bundle,
    square,
    square_mask,
)

KEY = {"Idempotency-Key": "7f3a"}


@pytest.fixture
def store(store):
    mask_bundle(store / "cells")
    number_bundle(store / "sizes")
    return store


def grey(png):
    return np.asarray(
        Image.open(io.BytesIO(png if isinstance(png, bytes) else base64.b64decode(png)))
    )


def predict(client, query, image=SURE_MASK, **options):
    return client.post(f"/v1/predict?{query}", content=image, **options)


def batch(client, query, *images):
    return client.post(f"/v1/predict/batch?{query}", files=[("file", ("a", i)) for i in images])


def infer(client, model, *images, headers=None, **fields):
    data = [base64.b64encode(image).decode() for image in images]
    tensor = {"name": "image", "datatype": "BYTES", "shape": [len(images)], "data": data}
    body = {"inputs": [tensor], **fields}
    return client.post(f"/v2/models/{model}/infer", json=body, headers=headers)


def stored(client, column):
    with client.app.state.service.review.database.reading() as connection:
        return [json.loads(text) for text in connection.scalars(select(column))]


def test_the_mask_and_maps_have_the_uploads_own_size_and_orientation(client):
    upright, buffer, exif = square_mask((300, 70)), io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(upright) * 255).save(buffer, "PNG", exif=exif)
    reply = ok(predict(client, "model=cells&include=mask&include=maps", buffer.getvalue()))
    assert (grey(reply["mask"]) == upright).all()
    assert {name: grey(png).shape for name, png in reply["maps"].items()} == dict.fromkeys(
        SIX_SCORES, (70, 300)
    )
    assert reply["areas"]["cell"] == pytest.approx(upright.mean())


@pytest.mark.parametrize("image", [SURE_MASK, UNSURE_MASK], ids=["accepted", "referred"])
def test_a_caller_gets_only_the_extras_that_it_asked_for(client, image):
    for query, extras in [("", set()), ("mask", {"mask"}), ("maps", {"maps", "map_ranges"})]:
        reply = ok(predict(client, f"model=cells{query and '&include='}{query}", image))
        assert reply.keys() & {"mask", "maps", "map_ranges"} == extras


def test_a_batch_of_differing_sizes_keeps_its_order(client):
    sizes = [(48, 40), (600, 33), (40, 48)]
    images = [square(255, size) for size in sizes]
    bad, *good = ok(batch(client, "model=cells&include=mask", b"junk", *images))["results"]
    assert bad["error"]["code"] == "not_an_image"
    for item, size in zip(good, sizes, strict=True):
        assert (grey(item["result"]["mask"]) == square_mask(size)).all()
    assert metric(client.get("/metrics"), "images_total", model="cells", decision="accept") == 3


def test_cases_are_compared_without_running_a_whole_large_image(client, tmp_path, monkeypatch):
    case = ok(predict(client, "model=cells", square(135, (700, 300))))["referral"]["case"]
    ok(answer(client, case, "none_of_these"))
    model, shapes = client.app.state.service.models.get("cells"), []
    other = familiar_bundle(tmp_path / "familiar", tmp_path / "images", keep_examples=False)
    model.familiarity, begin = demur.load(other.folder).familiarity, model.source.begin
    monkeypatch.setattr(model.source, "begin", lambda x: shapes.append(x.shape) or begin(x))
    assert client.get("/monitor/unknown").status_code == 200
    assert shapes == [(1, 256, 256, 3)]


def test_a_number_comes_with_its_interval_and_is_queued_when_in_doubt(client, store):
    items = ok(batch(client, "model=sizes", SURE_NUMBER, UNSURE_NUMBER))["results"]
    sure, unsure = (item["result"] for item in items)
    expected = demur.load(store / "sizes").predict(SURE_NUMBER).prediction
    assert sure["prediction"]["value"] == pytest.approx(expected.value)
    assert sure["prediction"]["interval"] == pytest.approx(expected.interval)
    assert [bool(each["referral"]["case"]) for each in (sure, unsure)] == [False, True]


@pytest.mark.parametrize(
    ("query", "code", "cause"),
    [
        ("model=colours&include=mask", "wrong_task", "classification reply cannot include 'mask'"),
        ("model=cells&include=mask,draws", "wrong_task", "cannot include 'draws'"),
        ("model=sizes&include=maps", "wrong_task", "regression reply cannot include 'maps'"),
        ("model=cells&include=masks", "invalid_request", "among doubt, draws, heatmap, maps, mask"),
    ],
)
def test_another_tasks_option_is_refused_in_one_line(client, query, code, cause):
    for headers in ({}, KEY):
        refusal = predict(client, query, headers=headers)
        assert problem(refusal) == (422, code)
        assert cause in refusal.json()["detail"]


def test_other_tasks_take_no_probabilities(client):
    for model in ("cells", "sizes"):
        refusal = client.post(f"/v1/assess?model={model}", json={"probabilities": {"a": 1, "b": 0}})
        assert problem(refusal) == (422, "model_takes_images")


def test_models_say_what_wrong_means(client):
    listed = {
        m["name"]: (m["task"], m["error_limit"]) for m in ok(client.get("/v1/models"))["models"]
    }
    assert listed == {
        "cells": ("segmentation", 0.8),
        "colours": ("classification", None),
        "sizes": ("regression", 1),
    }


def test_a_retry_gets_its_first_pictures_even_without_the_model(make_client, store):
    before, query = make_client(), "model=cells&include=mask"
    first = ok(predict(before, query, UNSURE_MASK, headers=KEY))
    tensors = ok(infer(before, "cells", SURE_MASK, headers={"Idempotency-Key": "2"}))
    assert ok(predict(before, query, UNSURE_MASK, headers=KEY)) == first
    other = predict(before, "model=cells", UNSURE_MASK, headers=KEY)
    assert problem(other) == (422, "idempotency_key_reused")
    assert [first] in stored(before, receipts.c.assessments)
    shutil.rmtree(store / "cells")
    after = make_client()
    assert ok(predict(after, query, UNSURE_MASK, headers=KEY)) == first
    assert ok(infer(after, "cells", SURE_MASK, headers={"Idempotency-Key": "2"})) == tensors
    assert len(stored(after, originals.c.assessment)) == 1


def test_full_size_images_count_against_the_limits(make_client):
    client, large = make_client(max_megapixels=0.1, max_reply_mb=0.1), square(255, (250, 250))
    assert problem(batch(client, "model=cells", large, large)) == (413, "too_many_pixels")
    ok(batch(client, "model=colours", large, large))
    assert problem(predict(client, "model=cells&include=maps", large)) == (413, "reply_too_large")
    ok(predict(client, "model=cells&include=mask", large))
    assert client.app.state.service.backlog.size == 0


def test_pictures_reserve_their_memory(make_client):
    client, large = make_client(max_backlog_mb=1.5), square(255, (250, 250))
    Reservation(client.app.state.service.backlog, None).take(size=1)
    ok(predict(client, "model=cells", large))
    assert problem(predict(client, "model=cells&include=maps", large)) == (503, "overloaded")


@pytest.mark.parametrize(
    ("model", "images"),
    [("cells", (SURE_MASK, square(135, (64, 36)))), ("sizes", (SURE_NUMBER, UNSURE_NUMBER))],
)
def test_v2_gives_the_tensors_that_its_metadata_lists(client, model, images):
    listed = ok(client.get(f"/v2/models/{model}"))["outputs"]
    given = ok(infer(client, model, *images))["outputs"]
    assert [each | {"shape": [2, *each["shape"][1:]]} for each in listed] == [
        {key: each[key] for key in ("name", "datatype", "shape")} for each in given
    ]
    assert all(len(each["data"]) == np.prod(each["shape"]) for each in given)
    assert {each["name"]: each["data"] for each in given}["refer"] == [False, True]
    refusal = infer(client, model, *images, outputs=[{"name": "label"}])
    assert (refusal.status_code, "no output 'label'" in refusal.text) == (400, True)


def test_v2_sends_a_binary_mask_as_the_file_itself(client):
    wanted = [{"name": "mask", "parameters": {"binary_data": True}}]
    reply = infer(client, "cells", SURE_MASK, outputs=wanted)
    binary = reply.content[int(reply.headers["inference-header-content-length"]) :]
    assert int.from_bytes(binary[:4], "little") == len(binary) - 4
    assert (grey(binary[4:]) == square_mask()).all()
