"""`--normal` from the command to the service and back, with a tiny backbone and with a table."""

import itertools
import json
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.metrics import roc_auc_score

import demur as package
from demur.bundles import Bundle
from demur.core.policy import SIX_SCORES
from demur.images import read_pixels
from demur.models.version_record import open_version
from demur_training.data import DataRequest, Split
from demur_training.data.history import History
from demur_training.networks.patches import Patches
from demur_training.tasks.reading import load_dataset_for, open_source
from tests.support.data import demur
from tests.support.review import ok, problem, review_of, stats

SIDE, PATCH = 32, 8


def write_parts(folder, count, seed, *, marked=False):
    """Grey and grainy. A marked part has a red square on the patch that its name gives."""
    generator = np.random.default_rng(seed)
    folder.mkdir(parents=True)
    for number in range(count):
        pixels = generator.normal(128, 20, (SIDE, SIDE, 3)).clip(0, 255).astype(np.uint8)
        row, column = generator.integers(SIDE // PATCH, size=2)
        if marked:
            pixels[row * PATCH :, column * PATCH :][:PATCH, :PATCH] = (255, 0, 0)
        Image.fromarray(pixels).save(folder / f"{number}-{row}-{column}.png")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    """The flags for a tiny backbone, which is exported only once."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Dinov2Config(image_size=SIDE, patch_size=PATCH, **sizes)
    folder, export, exported = tmp_path_factory.mktemp("backbone"), Patches.export, []
    transformers.Dinov2Model(config).save_pretrained(folder)

    def export_once(*arguments):
        exported[:] = exported or export(*arguments)
        return exported

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Patches, "export", export_once)
        patch.setattr("demur_training.graphs.memory.REMEMBERED", 16)
        yield "--normal", "good", "--net", f"hf:{folder}", "--size", SIDE, "--samples", 16


def splits_in(bundle, folder, **flags):
    source = open_source(DataRequest((str(folder),), **flags), bundle)
    dataset = load_dataset_for(bundle, source, skip_unreadable=False)
    return dataset.labels, History.of(bundle).splits_of(dataset)


def test_with_defects_of_two_kinds(quick, tmp_path, capsys, no_report):
    data, out = tmp_path / "data", tmp_path / "m"
    write_parts(data / "good", 120, 0)
    write_parts(data / "scratch", 20, 1, marked=True)
    write_parts(data / "stain", 20, 2, marked=True)
    assert "--epochs does not go" in demur("train", data, "--out", out, *quick, "--epochs", 2)
    assert "no image is labelled 'ok'" in demur("train", data, "--out", out, "--normal", "ok")
    assert demur("train", data, "--out", out, *quick) is None
    assert "8 choose, 32 certify and 0 test" in capsys.readouterr().err

    assert "nothing to tune" in demur("tune", out, data, "--views", 2)
    model = package.load(out)
    assert (model.classes, model.bundle.default_policy) == (("good", "anomalous"), "escapes-10")
    assert model.bundle.policies["risk-5"].prevalence == {"anomalous": 0.25}
    labels, splits = splits_in(model.bundle, data)
    assert set(splits[labels == 1]) == {Split.VALIDATION, Split.CALIBRATION}
    assert demur("evaluate", out, data, "--out", tmp_path / "report", "--sweep-images", 0) is None
    assert json.loads((tmp_path / "report" / "metrics.json").read_bytes())["images"] == 42 + 32
    assert "There is no test split" in (tmp_path / "report" / "report.html").read_text("utf-8")

    good, bad = write_parts(tmp_path / "a", 10, 3), write_parts(tmp_path / "b", 10, 4, marked=True)
    replies = [model.predict(file) for file in good + bad]
    strange = [reply.probabilities["anomalous"] for reply in replies]
    assert roc_auc_score([0] * 10 + [1] * 10, strange) == 1
    assert all(reply.referral.refer for reply in replies[10:])
    for score in set(SIX_SCORES) - {"variation_ratio"}:
        assert all(getattr(reply.uncertainty, score) > 0 for reply in replies)
    for file in bad:
        batch = model.source.begin(read_pixels(file, model.bundle.manifest.preprocessing)[None])
        peak = np.unravel_index(batch.trunk_outputs["map"]().argmax(), (4, 4))
        assert file.stem.endswith("-{}-{}".format(*peak))


def test_from_a_plain_folder_to_a_limit_on_escapes_that_verdicts_earned(
    quick, store, make_client, tmp_path, monkeypatch, no_report
):
    ids = (f"{number:032x}" for number in itertools.count(1))
    monkeypatch.setattr("demur.review.intake.new_id", ids.__next__)
    monkeypatch.setenv("DEMUR_MODEL_STORE", str(store))
    monkeypatch.setenv("DEMUR_DATA_DIR", str(tmp_path / "data"))
    write_parts(tmp_path / "camera", 150, 0)
    assert demur("train", tmp_path / "camera", "--out", store / "m", *quick) is None
    old = Bundle.open(store / "m")
    assert "at most 10% of 'good' images are referred." in old.policy(None)[1].describe()
    assert not any(each.guarantee and each.certified for each in old.policies.values())
    risk = ("--normal", "good", "--rule", "risk", "--max-error", "10%")
    assert "cannot limit the error" in demur("calibrate", store / "m", tmp_path / "camera", *risk)

    client = make_client(default_model="m", audit_rate=0.6)
    review_of(client).writer.lottery.random = random.Random(0).random
    traffic = tmp_path / "traffic"
    files = write_parts(traffic / "good", 220, 1)
    files += write_parts(traffic / "none of these", 100, 2, marked=True)
    random.Random(0).shuffle(files)
    lines = ["id,label"]
    for some in np.split(np.array(files), 5):
        uploads = [("file", ("part.png", file.read_bytes())) for file in some]
        results = ok(client.post("/v1/predict/batch", files=uploads))["results"]
        cases = [item["result"]["referral"]["case"] for item in results]
        lines += [f"{case},{f.parent.name}" for case, f in zip(cases, some, strict=True) if case]
        # The defects break no promise, although they make far more than 10% of the referrals.
        assert stats(client)["policies"][0]["promises"] == []
    ok(client.post("/v1/labels/file", content="\n".join(lines)))

    assert demur("retrain", "m") is None
    new = open_version(store / ".versions" / "m", 2)
    assert (new.manifest.classes, new.manifest.normal) == (("good", "anomalous"), True)
    assert new.default_policy.startswith("escapes")
    assert new.policy(None)[1].certified
    labels, splits = splits_in(new, traffic)
    assert Split.TRAINING not in splits[labels == 1]
    assert demur("models", "promote", "m") is None


def test_a_folder_of_defects_beside_one_of_good_parts_is_not_taken_as_good(tmp_path):
    for name in ("good", "dents"):
        write_parts(tmp_path / "parts" / name, 2, 0)
    paths = (str(tmp_path / "parts" / "good"), str(tmp_path / "parts" / "dents"))
    source = open_source(DataRequest(paths, normal="Good"))
    assert (source.classes, source.labels.tolist()) == (("good", "dents"), [0, 0, 1, 1])


@pytest.mark.parametrize(("offset", "unit"), [(-4e6, 1e4), (0, 1e-9)])
def test_a_raw_anomaly_score_on_any_scale(offset, unit, store, make_client, tmp_path, no_report):
    labels = np.repeat(["ok", "crack", "dent"], [300, 30, 30])
    scores = offset + unit * np.random.default_rng(0).normal(5 * (labels != "ok"))
    rows = (
        f"{label};{score}".replace(".", ",") for label, score in zip(labels, scores, strict=True)
    )
    table = tmp_path / "scores.csv"
    table.write_text("\r\n".join(["label;pred_score", *rows]), encoding="utf-8-sig")
    assert demur("import", table, "--normal", "ok", "--out", store / "m") is None
    flags = ("--rule", "risk", "--max-missed", "anomalous=15%")
    assert demur("calibrate", shutil.copytree(store / "m", tmp_path / "c"), table, *flags) is None

    client = make_client(default_model="m")
    usual, odd, wild = (
        ok(client.post("/v1/assess", json={"anomaly_score": score}))
        for score in (offset, offset + 5 * unit, 1e308)
    )
    assert (usual["prediction"]["label"], usual["referral"]["refer"]) == ("ok", False)
    assert usual["referral"]["guarantee"]["targets"][0]["kind"] == "missed"
    for reply in (odd, wild):
        assert (reply["prediction"]["label"], reply["referral"]["refer"]) == ("anomalous", True)
    refused = client.post("/v1/assess", json={"probabilities": {"ok": 1.0, "anomalous": 0.0}})
    assert "invalid_scores" in problem(refused)
