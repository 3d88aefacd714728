"""Importing a model with a sigmoid for each finding, measuring it, and teaching it more."""

import csv
import json

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit
from sklearn.metrics import average_precision_score, roc_auc_score

import demur as package
from demur.bundles import Bundle
from demur.core.settings import read_settings
from demur_training.graphs.importer import Measured
from demur_training.make.retraining.next_version import retrain
from demur_training.make.retraining.origin import Origin
from demur_training.tasks.multilabel.cuts import best_cut
from demur_training.tasks.multilabel.importing import fit_posterior
from demur_training.tasks.multilabel.ranking import FindingRanking, near_chance_advice
from tests.support.data import demur
from tests.support.findings import COLOURS, logits_of, write_findings, write_sigmoids
from tests.support.verdicts import example, verdicts_of

FLAGS = ("--task", "multilabel", "--classes", ",".join(COLOURS))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_findings(tmp_path_factory.mktemp("findings") / "data", 400)[0]


@pytest.mark.parametrize("ending", ["Sigmoid", None])
def test_the_answers_are_the_networks_own(ending, table, tmp_path):
    file = write_sigmoids(tmp_path / "m.onnx", ending)
    assert demur("import", file, "--out", tmp_path / "m", *FLAGS) is None
    image = table.with_name("0-0.png")
    expected = expit(logits_of(np.asarray(Image.open(image))[None]))[0]
    reply = package.load(tmp_path / "m").predict(image)
    assert list(reply.probabilities.values()) == pytest.approx(expected, abs=1e-5)


def test_with_data_it_has_draws_a_promise_and_a_report(table, tmp_path):
    out, file = tmp_path / "m", write_sigmoids(tmp_path / "m.onnx")
    assert demur("import", file, "--data", table, "--out", out, *FLAGS, "--samples", 20) is None
    assert Bundle.open(out).manifest.method == "laplace"
    assert Bundle.open(out).policies["risk-5"].certified
    assert package.load(out).predict(table.with_name("0-0.png")).uncertainty.mutual_information > 0

    other, present = write_findings(tmp_path / "other", 100, seed=1)
    assert demur("evaluate", out, other, "--out", tmp_path / "report") is None
    with (tmp_path / "report" / "predictions.csv").open() as text:
        rows = {row["file"]: row for row in csv.DictReader(text)}
    scores = [[float(rows[f"1-{n}.png"][f"p_{name}"]) for name in COLOURS] for n in range(100)]
    metrics = json.loads((tmp_path / "report" / "metrics.json").read_text())
    expected = average_precision_score(present, scores)
    assert metrics["mean_average_precision"]["value"] == pytest.approx(expected)
    assert [each["images"] for each in metrics["findings"].values()] == present.sum(0).tolist()
    assert f"mean average precision is <b>{expected:.3g}" in (
        (tmp_path / "report" / "report.html").read_text()
    )


def test_verdicts_mend_the_last_layer(table, tmp_path, no_report):
    file = write_sigmoids(tmp_path / "m.onnx", bias=-7)
    flags = ("--data", table, *FLAGS, "--samples", 8, "--allow-odd-data")
    assert demur("import", file, "--out", tmp_path / "m", *flags) is None
    cases, present = write_findings(tmp_path / "cases", 40, seed=1)
    files = [cases.with_name(f"1-{number}.png") for number in range(40)]
    truths = [tuple(sorted(np.compress(row, COLOURS).tolist())) for row in present]
    examples = [example(*pair, kept_apart=False) for pair in zip(files, truths, strict=True)]
    old = Bundle.open(tmp_path / "m")
    retrain(old, Origin.of(old), verdicts_of(examples), tmp_path / "new", read_settings())

    def right(name):
        model = package.load(tmp_path / name)
        chances = np.array([list(model.predict(file).probabilities.values()) for file in files])
        return ((chances > 0.5) == present).all(axis=1).sum()

    # The old version's probabilities are far too low, which only its cuts make up for.
    assert max(old.manifest.task_settings["cuts"]) < 0.3
    assert right("m") < 25 < 35 < right("new")


def test_one_findings_posterior_is_the_inverse_of_its_curvature():
    """With equal probabilities the Kronecker form is exact."""
    inputs = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    logits = np.tile(np.float32([0, -3]), (50, 1))
    measured = Measured(inputs, inputs, logits, None)
    curvature, prior = fit_posterior(measured, measured, np.zeros((50, 2), np.int8))
    found = curvature.deviations(inputs, prior) ** 2 @ curvature.output_axes.T**2
    for column, chance in enumerate(expit(logits[0])):
        weight = chance * (1 - chance)
        covariance = np.linalg.inv(weight * inputs.T @ inputs + prior * np.eye(4))
        expected = ((inputs @ covariance) * inputs).sum(axis=1) + 1 / (50 * weight + prior)
        assert found[:, column] == pytest.approx(expected, rel=1e-4)


def test_rankings_are_scikit_learns_with_ties_copies_and_unknowns():
    generator = np.random.default_rng(0)
    marks, copies = generator.integers(-1, 2, 300), generator.integers(0, 3, 300)
    scores, known = generator.normal(marks, 1).round(1), marks >= 0
    ranking, pair = FindingRanking(scores, marks), (marks[known], scores[known])
    expected = average_precision_score(*pair, sample_weight=copies[known])
    assert ranking.average_precision(copies) == pytest.approx(expected)
    assert ranking.auroc() == pytest.approx(roc_auc_score(*pair))


def test_findings_in_the_wrong_order_get_the_right_one():
    marks = np.random.default_rng(0).integers(2, size=(200, 3))
    assert near_chance_advice("abc", marks * 1.0, marks, "") is None
    assert "--classes b,c,a would" in near_chance_advice(
        "abc", marks[:, [1, 2, 0]] * 1.0, marks, ""
    )


def test_a_cut_moves_only_where_that_clearly_mends_answers():
    generator = np.random.default_rng(0)
    honest = expit(generator.normal(0, 3, 3_000))
    marks = (generator.random(3_000) < honest).astype(np.int8)
    assert best_cut(honest, marks) == 0.5
    assert best_cut(honest**2, marks) == pytest.approx(0.25, abs=0.07)
    assert best_cut(honest[:20] ** 2, marks[:20]) == 0.5
    assert best_cut(honest**2, np.where(marks, -1, 0)) == 0.5


def write_scores(file, form, count=400, seed=0):
    generator = np.random.default_rng(seed)
    logits = generator.normal(-8, 25, (count, 3))
    present = generator.random((count, 3)) < expit(logits)
    header, scores = ["labels", *COLOURS], expit(logits)
    truths = [["|".join(np.compress(row, COLOURS))] for row in present]
    if form == "columns":
        header, truths = [*COLOURS, *(f"logit_{name}" for name in COLOURS)], present * 1
        scores = logits
    with file.open("w") as text:
        rows = ([*truth, *row] for truth, row in zip(truths, scores, strict=True))
        csv.writer(text).writerows([header, *rows])
    return present, expit(logits)


@pytest.mark.parametrize("form", ["joined", "columns"])
def test_a_table_of_scores_has_a_column_for_each_finding(form, tmp_path):
    file, out = tmp_path / "scores.csv", tmp_path / "m"
    write_scores(file, form)
    assert "--task multilabel" in demur("import", file, "--out", out)
    assert demur("import", file, "--out", out, "--task", "multilabel") is None
    assert Bundle.open(out).version in (out / "MODEL_CARD.md").read_text()
    assert Bundle.open(out).policies["risk-5"].certified
    (reply,) = package.load(out).assess(np.array([[[0.99, 0.98, 0.01]]]))
    assert reply.labels == ("red", "green")

    present, scores = write_scores(file, form, seed=1)
    assert demur("evaluate", out, file, "--out", tmp_path / "report") is None
    metrics = json.loads((tmp_path / "report" / "metrics.json").read_text())
    expected = average_precision_score(present, scores)
    assert metrics["mean_average_precision"]["value"] == pytest.approx(expected)
