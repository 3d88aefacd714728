"""A cascade of two models that see other parts of an image, and so make other errors."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import demur as package
from demur.bundles import MANIFEST, Bundle
from demur.core.decision import Summary
from demur.core.errors import BundleError
from demur.core.policy import uncalibrated
from demur.core.settings import Settings
from demur.images import Preprocessing, read_pixels, reader, second_of
from demur.tasks.classification import Classification
from demur_training.calibration.observations import Observations
from demur_training.calibration.requests import risk_request
from demur_training.calibration.rules import fit_policy
from demur_training.data import Split, load_dataset
from demur_training.data.history import History
from demur_training.make.cascade import choose_gate
from demur_training.make.retraining.next_version import retrain
from demur_training.make.retraining.origin import Origin
from demur_training.tasks.reading import load_dataset_for, open_source
from demur_training.writing import rewrite
from tests.support.data import demur
from tests.support.exported import write_onnx
from tests.support.predictors import draws
from tests.support.review import eventually, ok, send_many
from tests.support.toy import CLASSES, SURE, WEIGHTS, picture, toy_bundle
from tests.support.verdicts import example, verdicts_of

WHOLE = Preprocessing(width=8, height=8, resize="stretch")
SCORE = "predictive_entropy"


def write_strips(folder, count, seed=0):
    """Three squares side by side, each a noisy sign of the class. A crop shows the middle one."""
    generator = np.random.default_rng(seed)
    for index in range(count):
        colours = generator.normal(70, 45, (1, 3, 3)) + 120 * np.eye(3)[index % 3]
        pixels = colours.repeat(8, 0).repeat(8, 1) + generator.normal(0, 8, (8, 24, 3))
        (folder / CLASSES[index % 3]).mkdir(parents=True, exist_ok=True)
        file = folder / CLASSES[index % 3] / f"{seed}-{index}.png"
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file)
    return folder


def remember(bundle, folder, split):
    dataset = load_dataset(open_source(folder), bundle.manifest.preprocessing)
    History.of(bundle).adding(split, dataset, np.arange(len(dataset))).write(bundle.folder)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Each model has learned from images of its own, and the second has its classes reversed."""
    root = tmp_path_factory.mktemp("cascade")
    first = toy_bundle(root / "first", policies={})
    second = toy_bundle(root / "second", CLASSES[::-1], 0.2, WEIGHTS[:, ::-1].copy(), policies={})
    second = rewrite(second, second.folder, {}, preprocessing=WHOLE, samples=20)
    remember(first, write_strips(root / "of-first", 30, seed=1), Split.TRAINING)
    remember(second, write_strips(root / "of-second", 30, seed=2), Split.TRAINING)
    remember(second, write_strips(root / "elsewhere", 30, seed=3), Split.TRAINING)
    for seed, count in ((0, 600), (1, 30), (2, 30)):
        write_strips(root / "data", count, seed)
    flags = ("--then", root / "second", "--data", root / "data", "--out", root / "store" / "both")
    assert demur("import", root / "first", *flags, "--allow-odd-data") is None
    return root


@pytest.fixture(scope="module")
def model(made):
    return package.load(made / "store" / "both")


@pytest.fixture(scope="module")
def files(made):
    return sorted((made / "data").glob("*/0-*"))[::10]


def test_the_first_answers_alone_or_both_answer_by_their_geometric_mean(made, model, files):
    first, second = (package.load(made / name) for name in ("first", "second"))
    gate, alone = model.bundle.manifest.cascade.gate, 0
    for file in files:
        reply = model.predict(file)
        own = draws(first, [first.read(file)])[0]
        expected = own[: reply.samples].mean(axis=0)
        if np.allclose(list(reply.probabilities.values()), expected, rtol=1e-6, atol=0):
            alone += 1
            assert reply.uncertainty.predictive_entropy <= gate.threshold
            continue
        roots = np.sqrt(own * draws(second, [second.read(file)], 100)[0, :, ::-1])
        expected = (roots / roots.sum(axis=1, keepdims=True)).mean(axis=0)
        assert list(reply.probabilities.values()) == pytest.approx(expected, abs=1e-6)
    assert 10 < alone < len(files) - 10


def test_an_upload_is_decoded_once_and_an_easy_one_resized_once(model, monkeypatch):
    calls = []
    decode, apply = reader.decode, Preprocessing.apply
    monkeypatch.setattr(reader, "decode", lambda *a: calls.append("decode") or decode(*a))
    monkeypatch.setattr(Preprocessing, "apply", lambda *a: calls.append(a[0].resize) or apply(*a))
    assert not model.predict(picture((200, 60, 60))).referral.refer
    assert calls == ["decode", "crop"]
    model.predict(picture((120, 120, 60)))
    assert calls[2:] == ["decode", "crop", "stretch"]


def test_a_huge_picture_is_not_held_for_the_second_model(model, files, monkeypatch):
    monkeypatch.setattr(reader, "MOST_HELD_BYTES", 200)
    later = second_of(model.read(files[0]))
    assert later.held_bytes == 8 * 8 * 3
    assert np.array_equal(later.make(), read_pixels(files[0], WHOLE))


def test_calibration_saw_what_is_served_and_nothing_that_either_model_learned(made, model):
    dataset = load_dataset_for(model.bundle, open_source(made / "data"), skip_unreadable=False)
    rows = np.flatnonzero(History.of(model.bundle).splits_of(dataset) == Split.CALIBRATION)
    certifying = [made / "data" / dataset.name(row) for row in rows]
    assert all(file.name.startswith("0-") for file in certifying)
    replies = [model.predict(file, policy="risk-5") for file in certifying]
    wrong = [
        reply.label != file.parent.name
        for reply, file in zip(replies, certifying, strict=True)
        if not reply.referral.refer
    ]
    evidence = model.bundle.policies["risk-5"].evidence
    assert (evidence.images - evidence.referred, evidence.wrongly_accepted) == (
        len(wrong),
        sum(wrong),
    )
    assert len(wrong) > len(rows) / 2


def test_it_knows_the_second_models_images_that_the_import_never_saw(made, model):
    message = demur("evaluate", model.bundle.folder, made / "elsewhere", "--out", made / "report")
    assert "trained or calibrated on all these images" in message


def test_it_is_served_with_a_heatmap_and_for_a_study(made, make_client, model, files):
    client = make_client(model_store=made / "store", default_model="both")
    content = [file.read_bytes() for file in files[:8]]
    for image in content[:4]:
        reply = client.post("/v1/predict?include=heatmap", files={"file": image}).json()
        assert reply["probabilities"] == pytest.approx(model.predict(image).probabilities)
        assert reply["heatmap"]
    study = client.post("/v1/predict/study", files=[("file", each) for each in content]).json()
    each = [model.predict(image).probabilities["red"] for image in content]
    assert study["probabilities"]["red"] == pytest.approx(np.mean(each), abs=0.01)


def test_it_is_priced_challenges_another_and_can_be_held(made, model, make_client, tmp_path):
    folder = shutil.copytree(model.bundle.folder, tmp_path / "both")
    prices = ("--review-cost", 1, "--error-cost", 10)
    assert demur("calibrate", folder, made / "data", "--rule", "cost", *prices, "--default") is None
    cheapest = package.load(folder)
    images = [file.read_bytes() for file in sorted((made / "data").glob("*/0-*"))[::15]]
    referred = sum(cheapest.predict(image).referral.refer for image in images)
    assert 0 < referred < len(images) / 2

    client, path = make_client(audit_rate=1, reload_seconds=0.02), "/v1/models/colours"
    ok(client.post(f"{path}/versions", json={"bundle": str(folder)}))
    send_many(client, images)

    def workload():
        found = ok(client.get(f"{path}/versions"))["comparison"]["workload"]
        return found["cases"] == len(images) and found

    assert eventually(workload)["challenger"] == referred
    ok(client.post(f"{path}/promote", json={"force": True}))
    assert not ok(client.post("/v1/predict", content=SURE))["referral"]["refer"]
    ok(client.post(f"{path}/hold", json={}))
    held = ok(client.post("/v1/predict", content=SURE))
    assert (held["model"]["version"], held["referral"]["refer"]) == (model.bundle.version, True)


def test_studies_and_tags_are_calibrated(made, model, tmp_path):
    names = sorted(file.relative_to(made / "data") for file in (made / "data").glob("*/0-*"))
    rows = [f"{name},{name.parent},{n // 2},{n // 2 % 2}" for n, name in enumerate(names)]
    (table := tmp_path / "a.csv").write_text("\n".join(["file,label,part,site", *rows]))
    flags = ("--images", made / "data", "--study-column", "part", "--tag-column", "site")
    asked = ("--rule", "risk", "--max-error", 0.3, "--name", "parts", "--out", tmp_path / "copy")
    folder = shutil.copytree(model.bundle.folder, tmp_path / "both")
    (folder / "fingerprints.npz").unlink()
    assert demur("calibrate", folder, table, *flags, *asked) is None
    policy = Bundle.open(tmp_path / "copy").policies["parts"]
    assert policy.study
    assert len(policy.parts) == 2


def test_retraining_keeps_both_models_and_fits_new_thresholds(model, tmp_path, no_report):
    cases = sorted(write_strips(tmp_path / "cases", 330, seed=4).glob("*/*"))
    verdicts = verdicts_of([example(file, file.parent.name, kept_apart=True) for file in cases])
    retrain(model.bundle, Origin(), verdicts, tmp_path / "new", Settings(device="cpu"))
    new = Bundle.open(tmp_path / "new")
    assert new.version == model.bundle.version
    assert 0 < new.policies["risk-5"].evidence.images <= len(cases)


def test_the_gate_and_the_second_model_are_part_of_the_version(model, tmp_path):
    folder = shutil.copytree(model.bundle.folder, tmp_path / "both")
    (folder / "then-head.onnx").write_bytes(b"")
    with pytest.raises(BundleError, match=r"then-head\.onnx is damaged"):
        package.load(folder)
    manifest = json.loads((folder / MANIFEST).read_bytes())
    manifest["cascade"]["gate"]["thresholds"][SCORE] *= 2
    (folder / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(BundleError, match="was fitted for model version"):
        package.load(folder)


def test_two_files_without_draws_make_a_cascade(made, tmp_path, no_report):
    small, large = write_onnx(tmp_path / "a.onnx"), write_onnx(tmp_path / "b.onnx", side=12)
    flags = ("--data", made / "data", "--classes", ",".join(CLASSES), "--draws", "none")
    assert demur("import", small, "--then", large, *flags, "--out", tmp_path / "m") is None
    model = package.load(tmp_path / "m")
    assert model.bundle.second.manifest.preprocessing.width == 12
    assert model.predict(picture((60, 200, 60))).label == "green"


def test_a_stored_models_name_may_also_be_that_of_the_datas_folder(made, tmp_path, monkeypatch):
    (tmp_path / "first").symlink_to(made / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEMUR_MODEL_STORE", str(made))
    flags = ("--data", "first", "--out", "m", "--allow-odd-data")
    assert demur("import", "first", "--then", "second", *flags) is None
    assert Bundle.open(tmp_path / "m").version == Bundle.open(made / "store" / "both").version


def test_what_cannot_be_joined_or_changed_is_refused_with_its_cause(made, model, tmp_path):
    other = toy_bundle(tmp_path / "other", ("red", "green", "navy")).folder
    data, both = ("--data", made / "data"), model.bundle.folder
    for second, flags, cause in [
        (made / "second", (), "needs labelled images"),
        (made / "first", data, "same as the first"),
        (other, data, "only one of"),
        (both, data, "cascade already"),
        ("nuclei", data, "nuclei is for segmentation"),
        (made / "second", (*data, "--views", 2), "import that model by itself"),
        (made / "second", (*data, "--mean", 0.5), "not for a bundle"),
        (made / "second", ("--data", made / "of-second"), "learned from all these"),
    ]:
        out = ("--out", tmp_path / "out")
        assert cause in demur("import", made / "first", "--then", second, *flags, *out)
        assert not (tmp_path / "out").exists()
    assert "is a cascade" in demur("tune", both, made / "data")
    fast = ("--rule", "risk", "--max-error", 0.1, "--fast")
    assert "needs no --fast" in demur("calibrate", both, made / "data", *fast)


def two_models(generator, count):
    """What the first sees, and what both do. Both owe their low error mostly to easy images."""
    difficulty, luck, score = generator.random((3, count))
    is_hard = difficulty > 0.6
    task, truths = Classification(("a", "b")), np.zeros(count, int)

    def observed(scores, wrong):
        summary = Summary(wrong.astype(int), np.eye(2)[wrong.astype(int)], {SCORE: scores})
        return Observations(task, truths, summary)

    return (
        observed(difficulty, luck < np.where(is_hard, 0.4, 0.04 * difficulty)),
        observed(score, luck < np.where(is_hard, 0.3 * score, 0.038 * difficulty)),
    )


def served(alone, both, goes_on):
    def either(own, joint):
        return np.where(goes_on, joint.T, own.T).T

    first, second = alone.summary, both.summary
    scores = dict.fromkeys(Classification.scores, either(first.scores[SCORE], second.scores[SCORE]))
    summary = Summary(
        either(first.predicted, second.predicted), either(first.mean, second.mean), scores
    )
    return Observations(alone.task, alone.labels, summary)


def test_one_promise_for_the_whole_holds_where_one_for_each_model_does_not(monkeypatch):
    monkeypatch.setattr(Classification, "scores", {SCORE: Classification.scores[SCORE]})
    generator, limit, runs = np.random.default_rng(0), 0.05, 30
    world, request = two_models(generator, 20_000), risk_request(limit, confidence=0.9)
    broken, accepted = {"whole": 0, "each": 0}, []
    for _ in range(runs):
        guide, calibration = two_models(generator, 500), two_models(generator, 2_000)
        gate = choose_gate(uncalibrated(SCORE), *guide)
        seen = [
            served(*each, each[0].decide(gate).referred) for each in (guide, calibration, world)
        ]
        taken = ~seen[2].decide(fit_policy(request, *seen[:2])).referred
        broken["whole"] += taken.any() and seen[2].wrong[taken].mean() > limit
        accepted.append(taken.mean())

        # Each is certified on all images, though the second gets only the hard ones.
        first, second = (
            fit_policy(request, *each) for each in zip(guide, calibration, strict=True)
        )
        goes_on = world[0].decide(first).referred
        taken = ~goes_on | ~world[1].decide(second).referred
        broken["each"] += served(*world, goes_on).wrong[taken].mean() > limit
    assert broken["whole"] <= 0.1 * runs
    assert broken["each"] > runs / 2
    assert np.mean(accepted) > 0.6
