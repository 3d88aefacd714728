"""What a retrained version's certificate allows for: unknown truths, lost images, earlier tries."""

from dataclasses import replace

import numpy as np
import pytest

from demur.bundles import Bundle
from demur.core.assessment import Target
from demur.core.policy import Budget
from demur.core.settings import read_settings
from demur.models.loading import open_predictor
from demur_training.calibration.policies import fit_policies
from demur_training.calibration.requests import Request, Succession, risk_request
from demur_training.calibration.rules import fit_policy
from demur_training.calibration.sweep import Sweep
from demur_training.data import DataRequest, Split, load_dataset
from demur_training.data.history import History
from demur_training.make.retraining.next_version import (
    open_last_layer,
    refit_last_layer,
    refit_thresholds,
)
from demur_training.make.training.train import train
from demur_training.options import TrainOptions
from demur_training.tasks import TASKS
from demur_training.tasks.reading import open_source
from tests.support.data import demur, write_colours
from tests.support.exported import write_onnx
from tests.support.exported_tasks import write_cells, write_values
from tests.support.simulated import asking, observations, simulate
from tests.support.tasks import mask_bundle, number_bundle
from tests.support.toy import toy_bundle, toy_policy

CLASSES = TASKS["classification"].calibration


def with_unknown(seen, unknown):
    return replace(seen, labels=np.where(unknown, -1, seen.labels), unknown=unknown)


@pytest.mark.parametrize("prevalence", [None, {"rare": 0.3}])
@pytest.mark.parametrize("kind", ["error", "missed", "false_negative", "false_positive"])
def test_unknown_images_fail_when_accepted_and_lost_ones_always(kind, prevalence):
    known = simulate(np.random.default_rng(0), 200, rare=0.3)
    scores = np.append(known.summary.scores["predictive_entropy"], [0.2, 0.4, 0.9])
    whole = observations(scores, np.append(known.wrong, [0] * 3), np.append(known.labels, [0] * 3))
    whole = replace(with_unknown(whole, np.arange(203) >= 200), lost=5)
    guarantee = toy_policy().guarantee.model_copy(update={"prevalence": prevalence})
    sweep = Sweep.of(whole, toy_policy(guarantee=guarantee), "predictive_entropy")
    target, grid = Target(kind=kind, label="rare", max=0.1), np.array([0.1, 0.5, 1])

    of_known = replace(
        sweep, seen=known, bounds=sweep.bounds[:200], predicted=sweep.predicted[:200]
    )
    vars(of_known)["population"] = replace(sweep.population, rows=sweep.population.rows[:200])
    added = np.subtract(sweep.count(target, grid), of_known.count(target, grid))
    assert added.tolist() == [[5, 7, 8]] * 2


@pytest.mark.parametrize("gap", ["unknown", "lost"])
def test_hiding_the_wrong_images_certifies_nothing(gap):
    honest, careless = [], []
    for seed in range(40):
        generator = np.random.default_rng(seed)
        guide, seen = (simulate(generator, n, slope=0, floor=0.021) for n in (200, 1_000))
        rest = seen.take(~seen.wrong)
        counted = with_unknown(seen, seen.wrong)
        if gap == "lost":
            counted = replace(rest, lost=int(seen.wrong.sum()))
        honest.append(fit_policy(risk_request(0.02), guide, counted).certified)
        careless.append(fit_policy(risk_request(0.02), guide, rest).certified)
    assert np.mean(honest) <= 0.05 < 0.9 < np.mean(careless)


@pytest.mark.parametrize("per_class", [False, True])
def test_sets_and_budgets_allow_for_gaps_and_the_mean_rule_ignores_them(per_class):
    seen = simulate(np.random.default_rng(0), 400, slope=0, rare=0.5)
    sets = replace(asking(error=0.2), set_coverage=0.95, set_per_class=per_class)
    assert set(fit_policy(sets, seen, seen, cover=CLASSES.cover).sets.floors) == {1}
    for gaps in (with_unknown(seen, np.arange(400) < 30), replace(seen, lost=30)):
        assert set(fit_policy(sets, seen, gaps, cover=CLASSES.cover).sets.floors) == {0}
        assert fit_policy(Request("mean"), seen, gaps).threshold is None
    budget = Request("budget", budget=Budget(max_referred=0.1, confidence=0.95))
    assert fit_policy(budget, seen, seen).certified
    assert not fit_policy(budget, seen, replace(seen, lost=45)).certified


@pytest.mark.parametrize(
    ("make", "write"), [(mask_bundle, write_cells), (number_bundle, write_values)]
)
def test_an_unknown_mask_or_value_is_wrong_whatever_stands_in_for_it(tmp_path, make, write):
    bundle = make(tmp_path / "m")
    predictor, source = (
        open_predictor(bundle, read_settings()),
        open_source(write(tmp_path / "d", 40)),
    )

    def fitted(unknown):
        dataset = load_dataset(replace(source, unknown=unknown), bundle.manifest.preprocessing)
        rows, loose = (
            np.arange(40),
            {"p": Request("budget", budget=Budget(max_referred=0.1, confidence=0.95))},
        )
        task = TASKS[bundle.manifest.task].calibration
        return fit_policies(predictor, task, dataset, rows[:0], rows, loose)[0]["p"]

    known, unknown = fitted(()), fitted(range(40))
    accepted = known.evidence.images - known.evidence.referred
    assert known.evidence.wrongly_accepted < accepted == unknown.evidence.wrongly_accepted
    assert (known.intervals is not None, unknown.intervals) == (make is number_bundle, None)


@pytest.mark.parametrize("way", ["train", "last layer", "thresholds"])
@pytest.mark.usefixtures("no_report")
def test_each_way_of_retraining_takes_all_three(tmp_path, way, monkeypatch):
    fitted = []

    def watched(request, guide, seen, *others):
        fitted.append((request.guarantee and request.guarantee.confidence, guide, seen))
        return fit_policy(request, guide, seen, *others)

    old, out, settings = toy_bundle(tmp_path / "old"), tmp_path / "new", read_settings()
    images = write_colours(tmp_path / "images", 120, blur=15)
    splits = np.resize(np.int8([0, 1, 2, 2, 3]), 120)
    source = replace(open_source(images).with_classes(old.manifest.classes), given_splits=splits)
    # The first is a copy of a test image, and the second cannot be read.
    copy, unreadable, *others = np.flatnonzero(splits == Split.CALIBRATION)[:6].tolist()
    files = {copy: source.fetch(4), unreadable: b"no image"}
    fetch = source.fetch
    source = replace(
        source,
        lost=7,
        unknown=[copy, unreadable, *others],
        fetch=lambda r: files.get(r) or fetch(r),
    )
    if way == "last layer":
        options = ("--out", tmp_path / "imported", "--classes", "red,green,blue", "--samples", 4)
        assert (
            demur("import", write_onnx(tmp_path / "m.onnx"), *options, "--draws", "dropout") is None
        )
        old = Bundle.open(tmp_path / "imported")
    succeeds = Succession(old, lambda name: 0.1 if name == "risk-5" else 1)
    monkeypatch.setattr("demur_training.calibration.policies.fit_policy", watched)
    if way == "train":
        data, quick = DataRequest(("d",), source=source), {"epochs": 1, "sweep_images": 0}
        train(
            TrainOptions(
                data, out, "small", size=16, skip_unreadable=True, succeeds=succeeds, **quick
            )
        )
    elif way == "last layer":
        refit_last_layer(succeeds, open_last_layer(old), source, out, settings, False)
    else:
        dataset = load_dataset(source, old.manifest.preprocessing, skip_unreadable=True)
        refit_thresholds(succeeds, dataset, out, settings, False)

    assert [confidence for confidence, _, _ in fitted[:3]] == pytest.approx([0.95, 0.95, 0.995])
    _, guide, seen = fitted[0]
    assert (seen.lost, seen.unknown.sum(), guide.unknown.sum()) == (7 + 1, len(others), 0)
    new = Bundle.open(out)
    assert new.policies["risk-5"].guarantee.confidence == 0.95
    assert len(History.of(new).used[Split.CALIBRATION]) == 48 - 2


def test_a_share_of_the_risk_makes_the_certificate_and_its_alternatives_harder(tmp_path):
    bundle = toy_bundle(tmp_path / "toy")
    source = open_source(write_colours(tmp_path / "images", 120, blur=10))
    dataset = load_dataset(
        source.with_classes(bundle.manifest.classes), bundle.manifest.preprocessing
    )
    predictor, rows = open_predictor(bundle, read_settings()), np.arange(120)
    requests = dict.fromkeys(["whole", "part"], risk_request(0.05))
    succeeds = Succession(bundle, {"whole": 1, "part": 1e-4}.get)
    fitted, _ = fit_policies(predictor, CLASSES, dataset, rows, rows, requests, succeeds)
    whole, part = fitted.values()
    # With no error among 120, the chance under 5% is 0.002, and under 10% it is 0.000003.
    assert (whole.certified, part.certified) == (True, False)
    assert (bool(whole.alternatives), bool(part.alternatives)) == (True, False)
    assert part.guarantee == whole.guarantee
