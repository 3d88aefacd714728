import csv
import io
import random
import time
import uuid
from collections import Counter
from datetime import UTC, datetime

import numpy as np
import pytest
from PIL import ExifTags, Image
from scipy.stats import binomtest
from sqlalchemy import update

from demur.cli import main
from demur.images import IGNORED, encode_mask
from demur.monitor.ledger import fair_sample
from demur.monitor.ledger.counts import DAY
from demur.review import retention
from demur.review.retraining import read_verdicts
from demur.review.tables import originals
from demur.tables import from_text
from demur_training.data import load_dataset
from demur_training.tasks.reading import open_source
from tests.support.both_databases import on_sqlite
from tests.support.review import answer, ok, post, review_of, send, send_many, stats
from tests.support.tasks import (
    MASK_CLASSES,
    UNSURE_MASK,
    UNSURE_NUMBER,
    mask_bundle,
    number_bundle,
    square,
    square_mask,
)
from tests.support.toy import SURE, UNSURE, picture


@pytest.fixture
def export(database_url, tmp_path, capsys):
    """Gives the rows and what was printed, or else the error."""

    def run(*options, to="out"):
        with pytest.raises(SystemExit) as exit:
            main(
                [
                    "cases",
                    "export",
                    "--out",
                    str(tmp_path / to),
                    "--database",
                    database_url,
                    *options,
                ]
            )
        if exit.value.code:
            return exit.value.code
        with (tmp_path / to / "labels.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file)), capsys.readouterr().out

    return run


def draw(client, *numbers):
    review_of(client).writer.lottery.random = iter(numbers).__next__


def test_final_labels_and_originals_are_written_and_text_stays_text(client, export, tmp_path):
    jpeg, group, reference = picture("grey", "JPEG"), '=1+1,"x"\r\né', "@SUM(A1)"
    files = {"file": ("../../-evil.exe", jpeg)}
    reply = client.post("/v1/predict", files=files, params={"group": group, "reference": reference})
    case = ok(reply)["referral"]["case"]
    ok(answer(client, case, "red"))
    ok(answer(client, case, "blue"))
    ok(answer(client, send(client), "unusable"))
    send(client)
    (row,), printed = export()
    assert (row["path"], row["label"], row["sampling"]) == (
        f"images/{case}.jpg",
        "blue",
        "reviewed",
    )
    assert (tmp_path / "out" / row["path"]).read_bytes() == jpeg
    assert (row["group"], row["reference"]) == (f"'{group}", f"'{reference}")
    assert from_text(row["group"]) == group
    assert "unusable: 1" in printed
    assert "not an empty folder" in export()


@on_sqlite
def test_a_random_sample_has_the_traffic_s_mix_and_not_the_queue_s(make_client, export):
    shadow, live, chance = make_client(audit_rate=1), make_client(audit_rate=0.4), random.Random(0)
    review_of(shadow).writer.lottery.seed(1)
    review_of(live).writer.lottery.seed(2)
    early, late = [picture("blue")] * 40, chance.sample([SURE, UNSURE] * 80, 160)
    made = send_many(shadow, early) + send_many(live, late)
    for case, image in zip(made, early + late, strict=True):
        if case:
            ok(answer(live, case, {SURE: "red", UNSURE: "green"}.get(image, "blue")))
    stats(live)
    rows, printed = export("--random-sample")
    assert {row["sampling"] for row in rows} == {"random"}
    assert "40% chance" in printed
    for label, sent in (("blue", 40), ("red", 80), ("green", 80)):
        assert binomtest(sum(row["label"] == label for row in rows), sent, 0.4).pvalue > 0.02
    assert sum(row["label"] == "green" for row in export(to="all")[0]) == 80


def test_a_random_sample_lists_what_it_does_not_know(
    make_client, export, skip_ahead, monkeypatch, tmp_path
):
    monkeypatch.setattr(fair_sample, "SCOUTS", 0)
    unaudited, client = make_client(audit_rate=0), make_client(audit_rate=0.5)
    draw(unaudited, 0.1, 0.1)
    draw(client, 0.1, 0.1, 0.1, 0.9, 0.1, 0.1, 0.1, 0.1)
    slow, purged = send_many(client, [UNSURE] * 2)
    ok(answer(client, purged, "red"))
    skip_ahead(2 * DAY)
    retention.sweep(review_of(client).database, 1)
    first, unlucky, deleted, unusable, waiting, last = send_many(client, [UNSURE] * 6)
    for case in (slow, first, unlucky, last, send(unaudited)):
        ok(answer(client, case, "red"))
    ok(answer(client, unusable, "unusable"))
    ok(client.delete(f"/v1/cases/{deleted}"))
    send(unaudited, SURE)
    stats(unaudited)
    rows, printed = export("--random-sample")
    assert [row["case"] for row in rows] == [first, last]
    assert all(words in printed for words in ("retention", "lists 2 cases", "1 that were deleted"))
    with (tmp_path / "out" / "unknown.csv").open() as file:
        unknown = list(csv.DictReader(file))
    assert [row["case"] for row in unknown] == [unusable, waiting, "deleted"]
    assert (tmp_path / "out" / unknown[0]["path"]).read_bytes() == UNSURE
    for data in (tmp_path / "out", tmp_path / "out" / "labels.csv"):
        source = open_source(data)
        assert (len(source), source.unknown, source.lost, source.problems) == (4, [2, 3], 1, ())
    ok(answer(client, waiting, "red"))
    rows, _ = export("--random-sample", to="again")
    assert [row["case"] for row in rows] == [first, waiting, last]


@on_sqlite
def test_a_period_in_which_every_image_was_reviewed_is_a_whole_sample(
    make_client, export, skip_ahead, monkeypatch
):
    monkeypatch.setattr(fair_sample, "SCOUTS", 0)
    client = make_client(audit_rate=0.2)
    draw(client, 0.9, *[0.5] * 5, 0.1, 0.5)
    assert send(client, SURE) is None
    stats(client)
    skip_ahead(2 * DAY)
    since = ("--since", f"{datetime.fromtimestamp(time.time() - DAY, UTC):%Y-%m-%d}")
    *answered, last = send_many(client, [UNSURE] * 5 + [SURE, UNSURE])
    for case in answered:
        ok(answer(client, case, "red"))

    def exported(*options):
        rows, _ = export(*options, to=uuid.uuid4().hex)
        return Counter(row["sampling"] for row in rows)

    assert exported(*since) == {"reviewed": 6}
    assert exported(*since, "--random-sample") == {"random": 6}
    ok(answer(client, last, "red"))
    assert exported(*since) == exported(*since, "--random-sample") == {"random": 7}
    assert (exported(), exported("--random-sample")) == ({"reviewed": 7}, {"random": 1})
    ok(answer(client, last, "none_of_these"))
    ok(client.delete(f"/v1/cases/{last}"))
    assert exported(*since) == {"reviewed": 6}
    assert "1 that were deleted" in export(*since, "--random-sample")[1]


@on_sqlite
def test_a_case_without_an_image_is_left_out(client, export):
    with_image, without = send_many(client, [UNSURE] * 2)
    for case in (with_image, without):
        ok(answer(client, case, "red"))
    with review_of(client).database.writing() as connection:
        emptied = update(originals).where(originals.c.case_id == without).values(image=b"")
        connection.execute(emptied)
    rows, printed = export()
    assert [row["case"] for row in rows] == [with_image]
    assert "no image: 1" in printed


@on_sqlite
def test_corrected_masks_are_read_back_as_training_data(store, make_client, export, tmp_path):
    bundle = mask_bundle(store / "cells")
    client, corrected = make_client(default_model="cells"), []
    # This one is stored lying on its side, and its mask is upright.
    turned, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(io.BytesIO(square(135, (64, 32)))).save(turned, "PNG", exif=exif)
    for image, size in ((UNSURE_MASK, (48, 40)), (turned.getvalue(), (32, 64))):
        corrected.append(np.roll(square_mask(size), 5, axis=0))
        corrected[-1][0] = IGNORED
        ok(post(client, f"{send(client, image)}/verdict", mask=encode_mask(corrected[-1])))
    send(client, UNSURE_MASK)

    export()
    dataset = load_dataset(open_source(tmp_path / "out"), bundle.manifest.preprocessing)
    assert (dataset.source.classes, dataset.reviewed.tolist()) == (MASK_CLASSES, [True, True])
    assert [dataset.mask(row).tolist() for row in (0, 1)] == [mask.tolist() for mask in corrected]
    verdicts = read_verdicts(review_of(client).database, bundle, 0, attempts=None)
    assert list(map(verdicts.read_attachment, verdicts.examples)) == list(
        map(encode_mask, corrected)
    )


def test_typed_values_are_read_back_as_training_data(store, make_client, export, tmp_path):
    bundle = number_bundle(store / "redness")
    client, values = make_client(default_model="redness"), [0, -1e-7, 4.25]
    for red, value in enumerate(values):
        ok(post(client, f"{send(client, picture((red * 50, 0, 255)))}/verdict", value=value))
    ok(answer(client, send(client, UNSURE_NUMBER), "none_of_these"))
    send(client, UNSURE_NUMBER)

    rows, _ = export()
    assert float(rows[2]["predicted"]) == pytest.approx(1000 / 255, abs=0.5)
    dataset = load_dataset(open_source(tmp_path / "out"), bundle.manifest.preprocessing)
    assert dataset.truths(np.arange(3)).tolist() == values
    assert dataset.reviewed.all()
    examples = read_verdicts(review_of(client).database, bundle, 0, attempts=None).examples
    assert [example.truth for example in examples] == [*values, None]
