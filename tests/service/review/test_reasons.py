"""What a reviewer is told of why a case came to them, and the map that they can ask for."""

import io

import pytest
from PIL import Image

from tests.support.review import answer, ok, post, problem, send
from tests.support.tasks import (
    UNSURE_MASK,
    UNSURE_NUMBER,
    findings_bundle,
    mask_bundle,
    number_bundle,
)
from tests.support.toy import SURE, UNSURE, WEIGHTS, picture, toy_bundle

UNSURE_ALONE = "The model is too unsure of this image to decide alone."


def why(client, case, reviewer="a"):
    return ok(post(client, f"{case}/opinion", reviewer))["why"]


def reason(client, case, reviewer="a"):
    return why(client, case, reviewer).partition(". ")[0]


def heatmap(client, case, reviewer="a"):
    return client.post(f"/review/cases/{case}/heatmap", params={"reviewer": reviewer})


def test_every_task_says_why_and_has_a_map(store, make_client):
    findings_bundle(store / "findings")
    number_bundle(store / "sizes")
    mask_bundle(store / "cells")
    client = make_client()
    for model, image, doubt in (
        ("colours", picture((200, 180, 0)), "torn between 'red' (5"),
        ("findings", picture((250, 130, 0)), "least sure of 'moss'"),
        ("sizes", UNSURE_NUMBER, "give or take"),
        ("cells", UNSURE_MASK, "yellow regions"),
    ):
        case = send(client, image, model=model)
        assert why(client, case).startswith(UNSURE_ALONE)
        assert doubt in why(client, case)
        shown = Image.open(io.BytesIO(heatmap(client, case).content))
        assert shown.size == Image.open(io.BytesIO(image)).size


@pytest.mark.parametrize("readers", [1, 2])
def test_an_audit_reads_like_any_other_blind_case_also_to_its_second_reviewer(make_client, readers):
    client = make_client(audit_rate=1, readers=readers)
    audit, referred = send(client, SURE), send(client, UNSURE)
    told = reason(client, audit)
    assert told == reason(client, referred)
    assert "unsure" not in why(client, referred)
    assert "torn between" in why(client, referred)
    ok(answer(client, audit, "blue"))
    assert reason(client, audit, "b") == told


def test_a_reason_that_holds_for_every_image_is_told(store, make_client):
    toy_bundle(store / "new", policies={})
    client = make_client(default_model="colours", audit_rate=1)
    ok(client.post("/v1/models/colours/hold"))
    assert reason(client, send(client, SURE)) == reason(client, send(client, UNSURE))
    assert "on hold" in reason(client, send(client, SURE))
    assert "no certified threshold" in reason(client, send(client, SURE, model="new"))


def test_the_map_counts_as_seeing_the_opinion_and_as_no_image(client):
    case = send(client, picture((128, 126, 127), size=(3_000, 1_500)))
    assert Image.open(io.BytesIO(heatmap(client, case, "a").content)).size == (1_024, 512)
    assert ok(answer(client, case, "red", "a"))["verdict"]["opinion_seen"]
    assert not ok(answer(client, case, "blue", "b"))["verdict"]["opinion_seen"]
    assert len(ok(client.get("/v1/cases"))["items"]) == 1


def test_another_version_gives_no_map(tmp_path, make_client):
    case = send(make_client())
    toy_bundle(tmp_path / "later/colours", weights=2 * WEIGHTS)
    client = make_client(model_store=tmp_path / "later")
    assert problem(heatmap(client, case)) == (404, "unknown_version")
    assert not ok(answer(client, case, "red"))["verdict"]["opinion_seen"]
