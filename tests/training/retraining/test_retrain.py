"""`demur retrain` on the verdicts of a running service, for each kind of model."""

import itertools
import random
import re
import shutil

import numpy as np
import pytest

import demur as package
from demur.core.assessment import Guarantee, Target
from demur.core.retraining import SCOUTS
from demur.core.settings import read_settings
from demur.models.version_record import open_version
from demur.monitor.ledger.fair_sample import lot_of
from demur.monitor.retraining import read_attempts
from demur_training.data import Split, load_dataset
from demur_training.data.history import History
from demur_training.make.retraining.next_version import open_last_layer
from demur_training.tasks.reading import open_source
from tests.support.data import demur, write_colours
from tests.support.exported import BIAS, WEIGHTS, write_onnx
from tests.support.review import claim, eventually, ok, review_of, stats
from tests.support.score_tables import write_scores
from tests.support.toy import picture, toy_bundle, toy_policy

QUICK = ("--sweep-images", 0, "--no-images", "--classes", "red,green,blue", "--samples", 10)
# A table without a wrong row is taken only if its truth is named.
TRUTH = ("--label-column", "label")


@pytest.fixture(autouse=True)
def _same_every_time(monkeypatch, store, tmp_path, no_report):
    ids = (f"{number:032x}" for number in itertools.count(1))
    monkeypatch.setattr("demur.review.intake.new_id", ids.__next__)
    monkeypatch.setenv("DEMUR_MODEL_STORE", str(store))
    monkeypatch.setenv("DEMUR_DATA_DIR", str(tmp_path / "data"))


@pytest.fixture
def serve(make_client):
    def start(**settings):
        client = make_client(default_model="m", **settings)
        review_of(client).writer.lottery.random = random.Random(0).random
        return client

    return start


def send_files(client, files):
    """Each file's case, if it became one."""
    uploads = [("file", ("image.png", file.read_bytes())) for file in files]
    results = ok(client.post("/v1/predict/batch", files=uploads))["results"]
    cases = [item["result"]["referral"]["case"] for item in results]
    return {case: file for case, file in zip(cases, files, strict=True) if case}


def give(client, labels):
    table = "\n".join(["id,label", *(f"{case},{label}" for case, label in labels.items())])
    assert ok(client.post("/v1/labels/file", content=table))["recorded"] == len(labels)


def version(store, number):
    return open_version(store / ".versions" / "m", number)


def test_from_class_names_to_a_trained_model_in_service(store, serve, tmp_path):
    assert demur("init", "--classes", "red,green,blue", "--out", store / "m") is None
    client, folder = serve(), write_colours(tmp_path / "images", 120, blur=15)
    cases = send_files(client, sorted(folder.glob("*/*"), key=lambda file: file.name))
    message = demur("retrain", "m")
    assert "15 more verdicts to learn from and about 40 more verdicts on the random" in message
    assert "120 cases are waiting" in message

    give(client, {case: file.parent.name for case, file in cases.items()})
    review_of(client).writer.lottery.random = lambda: 0.9
    for name, colour in {"sure": (200, 60, 60), "close": (130, 130, 70)}.items():
        (tmp_path / name).write_bytes(picture(colour))
    _, close = send_files(client, [tmp_path / "sure", tmp_path / "close"])
    origin = store / "m" / "retraining.json"
    origin.write_text('{"training": {"net": "small", "epochs": 8, "sweep_images": 0, "size": 16}}')
    assert demur("retrain", "m") is None
    assert claim(client, order="teaching") == close

    new = version(store, 2)
    assert package.load(new.folder).predict(tmp_path / "sure").prediction.label == "red"
    # So few images certify nothing, and the default must then refer all, not fall back to a budget.
    assert (new.default_policy, new.policy(None)[1].certified) == ("risk-2", False)
    chance, dataset = (
        random.Random(0),
        load_dataset(open_source(folder), new.manifest.preprocessing),
    )
    in_random_share = {f"{f.parent.name}/{f.name}": chance.random() < 0.5 for f in cases.values()}
    for row, split in enumerate(History.of(new).splits_of(dataset)):
        assert (split > Split.TRAINING) == in_random_share[dataset.name(row)]
    assert demur("models", "promote", "m") is None
    assert not list((store / ".versions" / "m").glob(".demur-*"))


@pytest.mark.parametrize("draws", ["dropout", "none"])
def test_the_last_layer_is_found_again_in_a_bundle(draws, tmp_path):
    file = write_onnx(tmp_path / "m.onnx", ending="Softmax", batch=1, flatten_to=1, opset=8)
    assert demur("import", file, "--out", tmp_path / "m", "--draws", draws, *QUICK) is None
    _, layer = open_last_layer(package.load(tmp_path / "m").bundle)
    assert np.vstack([layer.weights, layer.bias]) == pytest.approx(
        np.vstack([WEIGHTS, BIAS]), abs=1e-5
    )


def test_an_imported_model_learns_a_new_class_and_keeps_its_policies(store, serve, tmp_path):
    original = write_colours(tmp_path / "original", 150, blur=15)
    file = write_onnx(tmp_path / "m.onnx")
    assert demur("import", file, "--out", store / "m", "--data", original, *QUICK) is None
    flags = (
        "--rule",
        "risk",
        "--max-error",
        0.2,
        "--always-refer",
        "blue",
        "--name",
        "ours",
        "--default",
    )
    assert demur("calibrate", store / "m", original, *flags, "--set-coverage", 0.9) is None
    client, generator = serve(audit_rate=1), np.random.default_rng(0)
    traffic = write_colours(tmp_path / "traffic", 90, seed=1, blur=15)
    (traffic / "white").mkdir()
    for number in range(30):
        colour = tuple(generator.integers(200, 250, 3).tolist())
        (traffic / "white" / f"{number}.png").write_bytes(picture(colour))
    # The first white images raise a drift alarm, and only images after it can certify.
    (tmp_path / "white").write_bytes(picture((255, 255, 255)))
    first = send_files(client, [tmp_path / "white"] * 30)
    assert stats(client)["policies"][0]["drift"]["alarms"]
    give(client, dict.fromkeys(first, "(unusable)"))
    files = sorted(traffic.glob("*/*"))
    cases = send_files(client, random.Random(0).sample(files, len(files)))
    ok(client.post("/v1/models/m/classes", json={"name": "white"}))
    give(client, {case: file.parent.name for case, file in cases.items()})

    moved = shutil.move(original, tmp_path / "moved")
    assert "name it with `demur retrain NAME --data DATA`" in demur("retrain", "m")
    assert demur("retrain", "m", "--data", moved) is None
    old, new = version(store, 1), version(store, 2)
    model = package.load(new.folder)
    colours = {"white": (225, 220, 230), "green": (70, 190, 70)}
    assert [model.predict(picture(each)).prediction.label for each in colours.values()] == [
        *colours
    ]
    ours = new.policy(None)[1]
    assert (new.default_policy, ours.certified, ours.always_refer) == ("ours", True, ("blue",))
    assert (ours.guarantee, ours.sets.coverage) == (old.policies["ours"].guarantee, 0.9)
    # The original data has no white image, so it is no fair sample.
    dataset = load_dataset(open_source(moved), new.manifest.preprocessing)
    assert set(History.of(new).splits_of(dataset)) == {Split.TRAINING}
    assert "'white' is new" in demur("models", "promote", "m")
    assert demur("models", "promote", "m", "--force") is None
    assert demur("retrain", "m") is None
    assert set(History.of(version(store, 3)).splits_of(dataset)) == {Split.TRAINING}


def test_a_network_whose_data_is_unknown_gets_new_thresholds(store, serve, tmp_path):
    guarantee = Guarantee(confidence=0.9, targets=(Target(kind="error", max=0.2),))
    old = toy_bundle(store / "m", policies={"ours": toy_policy(guarantee=guarantee, evidence=None)})
    client, folder = serve(audit_rate=1), write_colours(tmp_path / "images", 120, blur=15)
    cases = send_files(client, sorted(folder.glob("*/*")))
    give(client, {case: file.parent.name for case, file in cases.items()})
    assert "--epochs is for a model that Demur trains" in demur("retrain", "m", "--epochs", 1)
    assert demur("retrain", "m") is None
    new = version(store, 2)
    assert (new.version, new.policy(None)[1].guarantee) == (old.version, guarantee)
    assert new.policy(None)[1].certified
    assert new.policy(None)[1].evidence.images == len(History.of(new).used[Split.CALIBRATION])


def import_scores(store, tmp_path, sureness):
    """Two draws an image, of a model that is always right."""
    rows = [
        f"{image},{draw},a,{sure - draw / 100},{1 - sure + draw / 100}"
        for image, sure in enumerate(sureness)
        for draw in range(2)
    ]
    (tmp_path / "scores.csv").write_text("\n".join(["id,draw,label,a,b", *rows]))
    assert demur("import", tmp_path / "scores.csv", *TRUTH, "--out", store / "m") is None


def send_scores(client, sureness):
    values = [[[1 - sure, sure], [1.01 - sure, sure - 0.01]] for sure in sureness]
    bodies = [{"draws": {"classes": ["b", "a"], "values": each}} for each in values]
    return [ok(client.post("/v1/assess", json=body))["referral"]["case"] for body in bodies]


def test_a_model_that_runs_elsewhere_gets_new_thresholds(store, serve, tmp_path):
    generator = np.random.default_rng(0)
    import_scores(store, tmp_path, generator.uniform(0.6, 1, 400))
    client = serve(audit_rate=1)
    assert "needs a verdict that it can use" in demur("retrain", "m")
    give(client, dict.fromkeys(send_scores(client, generator.uniform(0.6, 1, 30)), "a"))
    assert demur("retrain", "m") is None
    before, after = (version(store, number).policy(None)[1] for number in (1, 2))
    assert after.certified
    assert after.evidence.images > before.evidence.images == 400 - 60

    # Left out, these would leave a flawless sample, and a promise that the traffic breaks.
    later = send_scores(client, generator.uniform(0.7, 1, 20))
    strange = [case for case in later if lot_of(case, None) >= SCOUTS][:2]
    give(client, {case: "(none of these)" if case in strange else "a" for case in later})
    assert demur("retrain", "m") is None
    assert not version(store, 3).policy(None)[1].certified

    # After a drift alarm, neither the table nor the earlier verdicts are like the traffic.
    send_scores(client, [0.52] * 25)
    assert stats(client)["policies"][0]["drift"]["alarms"]
    # The third attempt may spend a twelfth of the risk, which takes 272 flawless cases.
    lacking = re.search(r"about (\d+) more verdicts on the random", demur("retrain", "m"))
    # Up to three open cases from after the alarm are in the sample already.
    assert 269 <= 0.75 * int(lacking[1]) <= 273


@pytest.mark.parametrize("fate", ["left open", "deleted", "(unusable)"])
def test_cases_that_get_no_truth_count_against_the_certificate(store, serve, tmp_path, fate):
    generator = np.random.default_rng(0)
    import_scores(store, tmp_path, generator.uniform(0.6, 1, 400))
    client = serve(audit_rate=1)
    cases = send_scores(client, generator.uniform(0.6, 1, 80))
    # They may be the wrong ones. A scout that is left open would only end the sample sooner.
    hidden = [case for case in cases if lot_of(case, None) >= SCOUTS][:30]
    give(client, {case: "a" for case in cases if case not in hidden})
    if fate == "deleted":
        for case in hidden:
            ok(client.delete(f"/v1/cases/{case}"))
    elif fate == "(unusable)":
        give(client, dict.fromkeys(hidden, fate))
    assert demur("retrain", "m") is None
    assert [version(store, n).policies["risk-2"].certified for n in (1, 2)] == [True, False]


def test_a_version_that_used_a_case_erased_meanwhile_is_discarded(
    store, serve, tmp_path, monkeypatch
):
    generator = np.random.default_rng(0)
    import_scores(store, tmp_path, generator.uniform(0.6, 1, 400))
    client = serve(audit_rate=1)
    cases = send_scores(client, generator.uniform(0.6, 1, 4))
    give(client, dict.fromkeys(cases, "a"))

    def erase_one(*_):
        ok(client.delete(f"/v1/cases/{cases[0]}"))

    monkeypatch.setattr("demur_training.make.retraining.next_version.retrain", erase_one)
    assert "erased meanwhile" in demur("retrain", "m")


def test_after_a_broken_promise_only_later_images_certify(store, serve, tmp_path):
    generator = np.random.default_rng(0)
    import_scores(store, tmp_path, generator.uniform(0.6, 1, 400))
    client = serve(audit_rate=1)
    give(client, dict.fromkeys(send_scores(client, generator.uniform(0.6, 1, 60)), "a"))
    give(client, dict.fromkeys(send_scores(client, generator.uniform(0.6, 1, 12)), "b"))
    eventually(lambda: ok(client.get("/v1/models/m"))["held"])
    refusal = demur("retrain", "m")
    assert "about 244 more verdicts on the random share" in refusal
    assert "Only images since the change of" in refusal


def test_only_a_first_promotion_gives_a_policy_its_whole_risk_again(store, client, tmp_path):
    database, settings = review_of(client).database, read_settings()

    def share():
        return read_attempts(database, "colours", settings).risk_share("usual")

    shares = [share()]
    toy_bundle(tmp_path / "next", policies={"usual": toy_policy()})
    assert demur("models", "add", "colours", tmp_path / "next") is None
    promote = ("promote", "colours", 2, "--force")
    for command in (promote, ("rollback", "colours"), promote):
        read_attempts(database, "colours", settings).record_another()
        shares.append(share())
        assert demur("models", *command) is None
    assert [*shares, share()] == [1 / 2, 1 / 6, 1 / 6, 1 / 12, 1 / 12]


def test_a_successor_keeps_the_tags_and_certifies_a_new_site_from_its_cases(store, serve, tmp_path):
    generator = np.random.default_rng(0)
    table = write_scores(tmp_path / "scores.csv", generator, np.full(1_000, 0.005), site="old")
    assert demur("import", table, *TRUTH, "--tag-column", "site", "--out", store / "m") is None
    client, query = serve(), {"tag": ["site:new", "shift:night"]}
    cases = []
    for sure in generator.uniform(0.9, 1, 300):
        scores = {"probabilities": {"a": sure, "b": 1 - sure}}
        cases.append(ok(client.post("/v1/assess", json=scores, params=query))["referral"]["case"])
    give(client, dict.fromkeys(cases, "a"))
    assert demur("retrain", "m") is None
    before, after = (version(store, number).policies["risk-5"] for number in (1, 2))
    assert list(before.parts) == ["site:old"]
    assert (after.tags, list(after.parts)) == (("site",), ["site:new", "site:old"])


def test_a_new_version_inherits_the_prices(store, serve, tmp_path):
    generator = np.random.default_rng(0)
    import_scores(store, tmp_path, generator.uniform(0.6, 1, 400))
    prices = ("--rule", "cost", "--review-cost", 1, "--error-cost", 5, "--default")
    assert demur("calibrate", store / "m", tmp_path / "scores.csv", *TRUTH, *prices) is None
    client = serve(audit_rate=1)
    give(client, dict.fromkeys(send_scores(client, generator.uniform(0.6, 1, 130)), "a"))
    assert demur("retrain", "m") is None
    old, new = version(store, 1), version(store, 2)
    assert (new.default_policy, new.prices) == ("cost", old.prices)
    assert all(map(new.costs_of, new.policies.values()))
