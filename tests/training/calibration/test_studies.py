"""A promise about studies is certified on studies."""

import random
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from demur.bundles import Bundle
from demur.core.policy import StudyRule
from demur.core.settings import read_settings
from demur.models.studies import Study
from demur.models.version_record import open_version
from demur.tasks import open_task
from demur.tasks.task import Sampled, summarise
from demur_training.calibration.observations import Collector, Observations
from demur_training.calibration.requests import risk_request
from demur_training.calibration.rules import fit_policy
from demur_training.data import DataRequest, Split
from demur_training.data.dealing import SplitData
from demur_training.tasks.multilabel.cuts import with_cuts
from demur_training.tasks.reading import load_dataset_for, open_source
from tests.support.data import demur
from tests.support.exported import write_onnx
from tests.support.review import ok, review_of
from tests.support.tasks import findings_bundle
from tests.support.toy import toy_bundle

CLASSES = ("red", "green", "blue")
RISK = ("--rule", "risk", "--max-error", "10%")


def write_parts(folder, count, seed=0, views=3):
    """Red is good. A third of the parts have a blue defect, which only their last view shows."""
    generator, lines = np.random.default_rng(seed), ["path,label,part,tray"]
    folder.mkdir()
    for part in range(count):
        for view in range(views):
            label = 2 if part % 3 == 0 and view == views - 1 else 0
            colour = generator.normal(60, 15, 3) + 150 * np.eye(3)[label]
            pixels = (colour + generator.normal(0, 8, (8, 8, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"{part}-{view}.png")
            lines.append(f"{part}-{view}.png,{CLASSES[label]},{part % 2},{part // 2}")
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = write_parts(tmp_path_factory.mktemp("studies") / "parts", 120)
    table = (folder / "labels.csv").read_text().splitlines()
    # `part` counts afresh in each tray, and `serial` does not.
    serials = ["serial", *(line.partition("-")[0] for line in table[1:])]
    (folder / "labels.csv").write_text("\n".join(map(",".join, zip(table, serials, strict=True))))
    return folder


def test_calibrating_by_study_adds_a_policy_that_counts_studies(parts, tmp_path):
    bundle = toy_bundle(tmp_path / "m").folder
    by_any = (*RISK, "--combine", "any:red")
    assert demur("calibrate", bundle, parts, *by_any, "--study-column", "serial") is None
    by_tray = ("--study-column", "part", "--group-column", "tray", "--name", "trays")
    assert demur("calibrate", bundle, parts, *by_any, *by_tray) is None

    policies = Bundle.open(bundle).policies
    policy, trays = policies["risk-10-study"], policies["trays"]
    assert policy.certified
    assert policy.study == trays.study == StudyRule(combine="any", normal="red")
    assert (policy.guarantee.unit, trays.guarantee.unit) == ("study", "group_of_studies")
    assert 60 < policy.evidence.images < 120
    assert 30 < trays.evidence.images < 60
    assert policy.evidence.wrongly_accepted == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--study-column", "serial"), "it has 'red' and 'blue'. Label them alike, or pass"),
        (("--study-column", "serial", "--combine", "any"), "with --combine any:CLASS"),
        (("--study-column", "serial", "--combine", "most"), "takes mean or any, and not 'most'"),
        (("--study-column", "serial", "--combine", "any:red", "--fast"), "--fast does not go"),
        (("--study-column", "serail"), "there is no column 'serail'"),
        (("--combine", "any:red"), "--combine goes with --study-column"),
    ],
)
def test_what_makes_no_study_is_refused_with_its_cause(parts, tmp_path, flags, message):
    assert message in demur("calibrate", toy_bundle(tmp_path / "m").folder, parts, *RISK, *flags)


def test_an_import_by_study_is_reported_served_and_retrained_by_study(
    parts, tmp_path, store, make_client, monkeypatch
):
    monkeypatch.setenv("DEMUR_MODEL_STORE", str(store))
    monkeypatch.setenv("DEMUR_DATA_DIR", str(tmp_path / "data"))
    network = (write_onnx(tmp_path / "model.onnx"), "--classes", ",".join(CLASSES))
    by_study = ("--data", parts, "--study-column", "serial", "--combine", "any:red")
    assert demur("import", *network, *by_study, "--samples", 10, "--out", store / "m") is None
    first = Bundle.open(store / "m")
    assert all(policy.study for policy in first.policies.values() if policy.rule != "none")
    assert "Each study counts as one image" in (store / "m" / "report.html").read_text()

    monkeypatch.setenv("DEMUR_WRITE_REPORTS", "false")
    client = make_client(default_model="m", audit_rate=1)
    review_of(client).writer.lottery.random = random.Random(0).random
    live, labels = write_parts(tmp_path / "live", 30, seed=1), ["id,label"]
    for part in range(30):
        files = [("file", (file.name, file.read_bytes())) for file in live.glob(f"{part}-*.png")]
        reply = ok(client.post("/v1/predict/study", files=files))
        labels.append(f"{reply['id']},{'blue' if part % 3 == 0 else 'red'}")
    assert ok(client.post("/v1/labels/file", content="\n".join(labels)))["recorded"] == 30
    assert demur("retrain", "m") is None
    before, after = (open_version(store / ".versions" / "m", n).policies["risk-5"] for n in (1, 2))
    assert after.study == before.study
    assert 0 < after.evidence.images - before.evidence.images < 30


def simulated_parts(count, views):
    """By image and by study, for a calibrated model that is unsure of some images."""
    generator, task = np.random.default_rng(0), open_task("classification", ("good", "bad"))
    chances = generator.beta(0.25, 6, (count, views))
    truths = (generator.random(chances.shape) < chances).astype(np.int64)
    draws = np.stack([1 - chances, chances], axis=-1)[:, :, None].repeat(2, axis=2)
    rule, collector = StudyRule(combine="any", normal="good"), Collector(task)
    for own in draws:
        study = Study(task, rule)
        study.add(Sampled(None, None, own, None))
        collector.add(study.sampled())
    of_studies = np.array([task.truth_of_study(own, rule) for own in truths])
    images = Observations(task, truths.ravel(), summarise(task, draws.reshape(-1, 2, 2)))
    return images, collector.observations(of_studies)


def test_the_promise_holds_for_studies_but_would_not_with_the_threshold_for_images():
    images, studies = simulated_parts(3_000, views=6)
    generator, limit = np.random.default_rng(1), 0.1
    request = replace(risk_request(limit), score="least_confidence")

    def is_broken(population):
        guide, calibration = (
            population.take(generator.choice(len(population), n)) for n in (300, 1_000)
        )
        accepted = ~studies.decide(fit_policy(request, guide, calibration)).referred
        return accepted.any(), studies.wrong[accepted].sum() > limit * accepted.sum()

    by_study, by_image = (
        np.array([is_broken(each) for _ in range(20)]) for each in (studies, images)
    )
    assert by_study[:, 0].mean() > 0.5
    assert by_study[:, 1].sum() <= 3
    assert by_image[:, 1].all()


@pytest.mark.parametrize(("column", "is_lowered"), [("part", False), ("none", True)])
def test_cuts_are_chosen_on_studies_whose_images_all_bear_their_verdict(
    column, is_lowered, tmp_path
):
    bundle, lines = findings_bundle(tmp_path / "m", classes=("rust",)), ["path,labels,part"]
    (bundle.folder / "thresholds.json").unlink()
    for number in range(90):
        part, view = divmod(number, 3)
        red = 250 if part % 5 and view == 0 else 100
        Image.new("RGB", (8, 8), (red, 2 * number, 0)).save(tmp_path / f"{number}.png")
        lines.append(f"{number}.png,{'rust' if part % 5 else 'no findings'},{part}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    source = open_source(DataRequest((str(tmp_path / "labels.csv"),), study_column=column), bundle)
    dataset = load_dataset_for(bundle, source, skip_unreadable=False)
    data = SplitData(dataset, np.full(len(dataset), Split.VALIDATION, np.int8))
    assert (with_cuts(bundle, data, read_settings()).task.cuts[0] < 0.5) == is_lowered
