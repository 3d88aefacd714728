import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import demur
from demur.bundles.bundle import Bundle
from demur.http.pages.upload import SAMPLES
from demur.models.discovery import shipped_store
from demur_training.writing import add_file, add_policies
from tests.support.toy import UNSURE, WEIGHTS, toy_bundle, toy_policy

FILES = ["manifest.json", "thresholds.json", "trunk.onnx", "head.onnx"]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_file_is_named(store, name):
    path = store / "colours" / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(demur.BundleError, match=f"colours/{name} is damaged"):
        demur.load(path.parent)


@pytest.mark.parametrize("name", ["manifest.json", "trunk.onnx", "head.onnx"])
def test_a_missing_file_is_named(store, name):
    (store / "colours" / name).unlink()
    with pytest.raises(demur.BundleError, match=f"colours/{name} cannot be read"):
        demur.load(store / "colours")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seed": 1}, "fitted for model version"),
        ({"samples": 50}, "fitted for 100 draws"),
        ({"format_version": 4}, "upgrade Demur"),
        ({"classes": ["a", "a", "b"]}, "same name"),
        ({"files": {"../trunk.onnx": "0"}}, "manifest.json is damaged: files"),
    ],
)
def test_a_changed_manifest_is_refused(store, changes, cause):
    edit(store / "colours" / "manifest.json", **changes)
    with pytest.raises(demur.BundleError, match=cause):
        demur.load(store / "colours")


def test_a_graph_that_does_not_load_is_named(tmp_path):
    add_file(toy_bundle(tmp_path / "toy", policies={}), "head.onnx", b"junk")
    with pytest.raises(demur.BundleError, match=r"toy/head\.onnx is damaged"):
        demur.load(tmp_path / "toy")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_by_a_windows_editor_still_opens(store, encoding):
    before = Bundle.open(store / "colours")
    for path in before.folder.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert Bundle.open(before.folder) == before


def test_versions_follow_what_decides_the_answer(tmp_path):
    first, same = toy_bundle(tmp_path / "a"), toy_bundle(tmp_path / "b")
    others = toy_bundle(tmp_path / "c", rate=0.2), toy_bundle(tmp_path / "d", weights=2 * WEIGHTS)
    assert (first.version, first.policy_versions) == (same.version, same.policy_versions)
    assert len({bundle.version for bundle in (first, *others)}) == 3
    changed = add_policies(same, {"risk-2": toy_policy(0.4)})
    assert changed.version == first.version
    assert changed.policy_versions["mean"] == first.policy_versions["mean"]
    assert changed.policy_versions["risk-2"] != first.policy_versions["risk-2"]


def test_python_takes_paths_bytes_images_and_arrays(store, tmp_path):
    path = tmp_path / "image.png"
    path.write_bytes(UNSURE)
    model = demur.load(store / "colours")
    with Image.open(path) as image:
        inputs = [path, str(path), UNSURE, image, np.asarray(image), np.asarray(image) / 255]
        assert len({model.predict(each).uncertainty for each in inputs}) == 1
    with pytest.raises(demur.ImageError, match="not list"):
        model.predict([1, 2])


def test_the_shipped_model_knows_a_cat_without_torch():
    program = (
        "import sys, demur, demur.cli, demur.http.app, demur.http.pages.upload as web;"
        "import demur_training.calibration.policies, demur_training.make.evaluating;"
        "print(demur.load('cifar10').predict(web.SAMPLES['cat'].read()).prediction.label);"
        "print('torch' in sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.stdout.split(), run.stderr) == (["cat", "False"], "")


def test_the_shipped_model_has_its_policies_and_refers_a_blank():
    model = demur.load()
    assert set(model.bundle.policies) >= {
        "risk-1",
        "risk-2",
        "risk-5",
        "budget-10",
        "mean",
        "median",
    }
    assert all(policy.certified for policy in model.bundle.policies.values())
    assert model.predict(SAMPLES["cat"].read()).referral.policy == "risk-2"
    assert "unfamiliar" in model.predict(np.full((32, 32, 3), 200, np.uint8)).referral.reasons
    for folder in shipped_store().iterdir():
        assert sum(file.stat().st_size for file in folder.rglob("*")) < 15e6


def test_the_shipped_nuclei_model_accepts_its_sample_under_a_promise():
    model = demur.load("nuclei", device="cpu")
    assert model.bundle.policies["risk-10"].certified
    reply = model.predict(SAMPLES["nuclei"].read())
    assert (reply.referral.policy, reply.referral.reasons, reply.min_dice) == ("risk-10", (), 0.8)
    assert 0.02 < reply.areas["nucleus"] < 0.5


@pytest.mark.parametrize("folder", sorted(shipped_store().iterdir()), ids=lambda path: path.name)
def test_a_shipped_bundle_stays_under_15_megabytes(folder):
    assert sum(file.stat().st_size for file in folder.iterdir()) < 15e6


@pytest.mark.parametrize(
    "fields",
    [
        {"always_refer": ["pink"]},
        {
            "guarantee": {
                "confidence": 0.95,
                "targets": [{"kind": "missed", "label": "pink", "max": 0.1}],
            }
        },
        {"guarantee": {"confidence": 0.95, "targets": [], "prevalence": {"pink": 0.1}}},
        {"screening": {"label": "pink", "rule_out": 0.1, "rule_in": 0.9}},
    ],
)
def test_a_policy_that_names_another_class_is_refused(tmp_path, fields):
    with pytest.raises(demur.BundleError, match="unknown class 'pink'"):
        toy_bundle(tmp_path / "toy", policies={"odd": toy_policy(**fields)})
