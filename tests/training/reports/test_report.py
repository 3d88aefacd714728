import csv
import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from demur.core.decision import Decision
from demur.images import Preprocessing
from demur_training.data import load_dataset
from demur_training.data.dealing import choose_test_rows
from demur_training.data.history import History
from demur_training.reports.selection import trade_off
from demur_training.tasks.reading import open_source
from tests.support.data import demur, write_colours
from tests.support.exported import write_onnx
from tests.support.toy import WEIGHTS, toy_bundle, toy_policy

AWKWARD = ("=cmd", "$a^$ 猫", "<img src=x onerror=alert(1)>")


def evaluate(*arguments, out, command="evaluate"):
    assert demur(command, *arguments, "--out", out, "--sweep-images", 30) is None
    with (out / "predictions.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    page = re.sub(r'src="data:[^"]*"', "", (out / "report.html").read_text())
    assert not re.search(r"\b(nan|NaN|inf|None%)\b", page + str(rows))
    return json.loads((out / "metrics.json").read_text()), rows, page


@pytest.mark.usefixtures("rendered")
def test_the_three_files_agree_and_the_page_works_alone(tmp_path, browser):
    bundle = toy_bundle(tmp_path / "toy", AWKWARD, policies={"risk-2": toy_policy(0.2)})
    data = write_colours(tmp_path / "data", 300, classes=AWKWARD)
    metrics, rows, _ = evaluate(bundle.folder, data, out=tmp_path / "out")
    accepted = [row["correct"] for row in rows if row["refer"] == "FALSE"]
    assert metrics["policies"]["risk-2"]["accepted"] == len(accepted) / 300
    assert metrics["policies"]["risk-2"]["promises"][0]["failures"] == accepted.count("FALSE")
    assert {row["label"] for row in rows} == {"'=cmd", *AWKWARD[1:]}
    levels = [point["level"] for point in metrics["added_noise"]]
    assert levels == [0, 0.01, 0.02, 0.03, 0.04, 0.05, 0.25, 0.5]

    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "out" / "report.html").as_uri())
    expect(page.locator("h1")).to_contain_text(f"handles {len(accepted) / 300:.1%} of 300 images")
    page.set_viewport_size({"width": 360, "height": 4_000})
    expect(page.locator("td .status").first).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("heading", name="Which score finds the errors")).to_be_hidden()
    page.get_by_text("For researchers").click()
    expect(page.get_by_role("heading", name="Which score finds the errors")).to_be_visible()
    error = metrics["policies"]["risk-2"]["error_among_accepted"]
    expect(page.locator("[data-shows=error]")).to_have_text(f"{error:.2%}")
    page.get_by_role("slider").press("End")
    expect(page.locator("[data-shows=error]")).to_have_text(f"{1 - metrics['accuracy']:.2%}")
    assert page.locator(".gallery img").count() > 12
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert len([url for url in requests if not url.startswith("data:")]) == 1


def test_the_slider_starts_at_the_policy_and_takes_unfamiliar_images_last():
    scores, unfamiliar = np.linspace(0, 1, 1_000), np.arange(1_000) < 33
    reasons = {"uncertain": scores > 0.8, "unfamiliar": unfamiliar}
    served = Decision(unfamiliar | (scores > 0.8), reasons, None, scores, None, None)
    found = trade_off(served, wrong=unfamiliar | (np.arange(1_000) == 500))
    assert (found.accepted[found.own_step], found.error[found.own_step]) == (0.767, 1 / 767)
    assert (found.error[found.accepted.index(0.96)], found.error[-1]) == (1 / 960, 0.034)


def test_a_broken_promise_is_said_plainly_and_no_images_means_none(store, tmp_path, capsys):
    data = write_colours(tmp_path / "data", 300, blur=110)
    metrics, _, page = evaluate(store / "colours", data, "--no-images", out=tmp_path / "out")
    assert metrics["policies"]["risk-2"]["promises"][0]["status"] == "broken"
    assert "Broken: the promise" in capsys.readouterr().out
    assert page.index("Broken: the promise") < page.index("<h2")
    assert page.index("The worst class is") < page.index("<h2")
    assert "No score beats the plain softmax" in page
    assert 'src="data:image/png' not in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.usefixtures("rendered")
@pytest.mark.parametrize(
    ("count", "classes", "notes"),
    [
        (1, ("red",), ["only 1 independent", "Every image is of the class 'red'"]),
        (30, ("red", "green", "blue"), ["No prediction was wrong"]),
        (4, ("green", "red"), ["Every prediction was wrong", "1 of the classes have no image"]),
    ],
)
def test_thin_data_gets_a_message_and_no_nan(store, tmp_path, count, classes, notes):
    data = write_colours(tmp_path / "data", count, classes=classes, blur=1)
    metrics, rows, _ = evaluate(store / "colours", data, out=tmp_path / "out")
    assert len(rows) == count
    assert all(note in " ".join(metrics["notes"]) for note in notes)


@pytest.mark.usefixtures("rendered")
def test_compare_puts_bundles_side_by_side(store, tmp_path):
    other = toy_bundle(tmp_path / "b" / "colours", rate=0, weights=WEIGHTS / 9, policies={})
    data = write_colours(tmp_path / "data", 60)
    metrics, rows, page = evaluate(
        store / "colours", other.folder, data, out=tmp_path / "out", command="compare"
    )
    assert [model["model"] for model in metrics["models"]] == ["colours (1)", "colours (2)"]
    assert [row["file"] for row in rows[:60]] == [row["file"] for row in rows[60:]]
    assert "2 models on the same 60 images" in page
    assert "refers all 60 images" in page
    assert "Against colours (1), image by image" in page


def test_a_class_that_the_model_lacks_is_named(store, tmp_path):
    data = write_colours(tmp_path / "data", 4, classes=("red", "pink"))
    assert "the class 'pink'" in demur("evaluate", store / "colours", data, "--out", tmp_path / "o")


@pytest.mark.usefixtures("rendered")
def test_two_classes_without_draws(tmp_path):
    file = write_onnx(tmp_path / "model.onnx", layer="one number")
    assert demur("import", file, "--out", tmp_path / "model", "--classes", "green,red") is None
    data = write_colours(tmp_path / "data", 60, classes=("red", "green"))
    metrics, rows, page = evaluate(tmp_path / "model", data, out=tmp_path / "out")
    assert list(metrics["scores"]) == ["predictive_entropy", "least_confidence"]
    assert (metrics["gains"], {row["sigma_pred"] for row in rows}) == ({}, {""})
    assert metrics["screening"]["without_referral"]["roc"]["auc"] > 0.8
    assert "As a test for 'red'" in page
    assert "sigma_pred" not in page


def test_reviewed_cases_beside_a_random_sample_are_not_tested_on(tmp_path):
    files = sorted(write_colours(tmp_path, 12).glob("*/*.png"))
    kinds = ["reviewed", "random", "random"] * 4
    rows = [
        f"{f.parent.name}/{f.name},{f.parent.name},{k}" for f, k in zip(files, kinds, strict=True)
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,sampling", *rows]))
    dataset = load_dataset(open_source(tmp_path / "labels.csv"), Preprocessing(width=8, height=8))
    chosen = choose_test_rows(dataset, History.empty())
    assert (len(chosen), dataset.reviewed[chosen].any()) == (8, False)
