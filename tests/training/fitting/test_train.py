import json
import shutil
import subprocess
import time

import httpx
import numpy as np
import pytest
import torch

import demur as package
from demur.bundles.bundle import Bundle
from demur_training.data import Split
from demur_training.data.history import History
from demur_training.make.training.checkpoints import CHECKPOINT, read_checkpoint
from demur_training.make.training.choice import make_plan
from demur_training.options import TrainOptions
from tests.support.data import demur, write_colours, write_digits
from tests.support.server import DEMUR, serving_forked

QUICK = ("--augment", "shift", "--sweep-images", 0, "--device", "cpu")


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_training_leaves_an_accurate_calibrated_bundle(trained):
    bundle = Bundle.open(trained)
    assert set(bundle.policies) >= {"risk-1", "risk-2", "risk-5", "budget-10", "mean", "median"}
    assert bundle.manifest.preprocessing.shape == (8, 8, 1)
    assert metrics(trained)["accuracy"] > 0.95
    card = (trained / "MODEL_CARD.md").read_text()
    assert "demur train digits --out digits --net compact" in card
    assert str(trained.parent) not in card
    assert str(trained.parents[1]).encode() not in (trained / "trunk.onnx").read_bytes()


def test_the_four_splits_are_disjoint_and_recorded(trained):
    used = History.of(Bundle.open(trained)).used
    sizes = np.array([len(used[split]) for split in used])
    assert len(np.unique(np.concatenate(list(used.values())))) == sizes.sum() == 1797
    assert sizes / 1797 == pytest.approx([0.6, 0.1, 0.15, 0.15], abs=0.005)


def test_the_trained_bundle_is_served(trained, digits):
    file = min((digits / "3").iterdir())
    with serving_forked("--model-store", trained) as server:
        reply = httpx.post(f"{server.url}/v1/predict", content=file.read_bytes()).json()
    assert reply["prediction"]["label"] == "3"
    local = package.load(trained).predict(file)
    assert reply["probabilities"] == pytest.approx(local.probabilities, abs=1e-5)


def test_images_unlike_the_training_data_are_referred(trained):
    model = package.load(trained)
    noise = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)
    for image in (noise, np.zeros((8, 8), np.uint8), np.full((8, 8), 255, np.uint8)):
        assert "unfamiliar" in model.predict(image, policy="budget-10").referral.reasons
        assert "unfamiliar" not in model.predict(image, policy="mean").referral.reasons


def test_evaluate_finds_the_same_test_split(trained, digits, tmp_path):
    assert demur("evaluate", trained, digits, "--out", tmp_path, "--sweep-images", 0) is None
    # A bundle's own table names no file.
    again, stored = (
        [line.split(",", 2)[2] for line in (folder / "predictions.csv").read_text().splitlines()]
        for folder in (tmp_path, trained)
    )
    assert again == stored


def test_calibrate_leaves_out_what_the_model_has_seen(trained, digits, tmp_path, capsys):
    options = ("--rule", "risk", "--max-error", "5%", "--name", "again", "--out", tmp_path / "copy")
    assert demur("calibrate", trained, digits, *options) is None
    used = History.of(Bundle.open(trained)).used
    seen = len(used[Split.TRAINING]) + len(used[Split.VALIDATION])
    assert f"Leaving out {seen:,} images" in capsys.readouterr().err
    policies = Bundle.open(tmp_path / "copy").policies
    assert policies["again"].evidence.images == len(used[Split.CALIBRATION])
    assert policies["again"].threshold == pytest.approx(policies["risk-5"].threshold)


@pytest.mark.usefixtures("no_report")
def test_a_killed_run_resumes_to_the_same_model(tmp_path, capsys):
    data = write_digits(tmp_path / "data", lambda index, label: label < 3 and index < 900)
    command = ["train", data, "--epochs", 6, "--samples", 5, *QUICK, "--out"]
    with subprocess.Popen([*DEMUR, *map(str, command), tmp_path / "killed"]) as process:
        while process.poll() is None and not (tmp_path / "killed" / CHECKPOINT).exists():
            time.sleep(0.01)
        process.kill()
    assert read_checkpoint(tmp_path / "killed" / CHECKPOINT)["epoch"] < 6

    assert "other settings (rate)" in demur(*command, tmp_path / "killed", "--rate", 0.4)
    assert demur(*command, tmp_path / "killed") is None
    printed = capsys.readouterr().err
    assert "Resuming after epoch" in printed
    assert not Bundle.open(tmp_path / "killed").policy(None)[1].certified
    assert demur(*command, tmp_path / "unbroken") is None
    assert Bundle.open(tmp_path / "killed").version == Bundle.open(tmp_path / "unbroken").version


def test_from_continues_with_a_new_class_and_keeps_the_splits(trained, digits, tmp_path):
    data = shutil.copytree(digits, tmp_path / "data")
    (data / "0").rename(data / "zero")
    out = tmp_path / "next"
    options = ("--from", trained, "--epochs", 1, "--seed", 5, "--sweep-images", 0, "--samples", 5)
    assert demur("train", data, "--out", out, *options) is None
    before, after = (History.of(Bundle.open(folder)).used for folder in (trained, out))
    assert all(np.array_equal(before[split], after[split]) for split in before)
    first, second = (
        read_checkpoint(f / CHECKPOINT)["best"]["conv7.0.weight"] for f in (trained, out)
    )
    assert torch.cosine_similarity(first.flatten(), second.flatten(), 0) > 0.98
    assert metrics(out)["classes"][-1] == "zero"
    assert metrics(out)["accuracy"] > 0.85


def test_from_never_holds_out_new_images_of_a_patient_that_was_trained_on(tmp_path):
    def table(seed):
        files = sorted(write_colours(tmp_path / str(seed), 120, seed=seed).glob("*/*"))
        rows = [f"{file},{file.parent.name},P{n % 60}" for n, file in enumerate(files)]
        (tmp_path / f"{seed}.csv").write_text("\n".join(["path,label,patient", *rows]))
        return tmp_path / f"{seed}.csv"

    first, options = tmp_path / "first", ("--epochs", 1, "--samples", 4, *QUICK)
    assert (
        demur("train", table(0), "--out", first, "--net", "small", "--size", 16, *options) is None
    )
    plan = make_plan(TrainOptions(str(table(1)), tmp_path / "next", earlier_run=first, seed=1))
    history = History.of(plan.earlier.bundle)
    groups = history.adding_splits(plan.images.dataset, plan.images.splits).groups
    assert len(groups[Split.TRAINING]) > 30
    for split in (Split.CALIBRATION, Split.TEST):
        assert not np.isin(groups[split], groups[Split.TRAINING]).any()


def test_the_thesis_network_takes_its_own_optimiser_and_is_stored_at_half_size(tmp_path):
    data = write_digits(tmp_path / "data", lambda index, label: label < 3 and index < 900)
    options = ("--net", "lenet-all-mc", "--size", 16, "--optimiser", "sgd", "--epochs", 6)
    out = tmp_path / "out"
    assert demur("train", data, "--out", out, *options, "--samples", 5, *QUICK) is None
    assert metrics(out)["accuracy"] > 0.7
    assert metrics(out)["samples"] == 5
    state = read_checkpoint(out / CHECKPOINT)
    assert state["optimisers"][0]["param_groups"][0]["weight_decay"] == 0.0005
    weights = sum(tensor.numel() for tensor in state["best"].values())
    assert (out / "head.onnx").stat().st_size < 2.1 * weights


@pytest.mark.parametrize("mode", [("--freeze",), ("--augment", "none")], ids=["frozen", "tuned"])
def test_a_backbone_from_a_local_folder(digits, tmp_path, mode):
    from transformers import ResNetConfig, ResNetModel

    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=16, hidden_sizes=[64], depths=[1], layer_type="basic")
    ResNetModel(config).save_pretrained(tmp_path / "backbone")
    out = tmp_path / "out"
    options = ("--net", f"hf:{tmp_path / 'backbone'}", "--size", 16, "--epochs", 4, *mode)
    assert demur("train", digits, "--out", out, "--sweep-images", 0, *options) is None
    assert metrics(out)["accuracy"] > 0.6
    assert [site.shape for site in Bundle.open(out).manifest.noise] == [(64,), (512,)]
    saved = read_checkpoint(out / CHECKPOINT)["best"]
    assert any(name.startswith("backbone.") for name in saved) is (mode[0] != "--freeze")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--net", "vgg"), "Unknown network 'vgg'"),
        (("--noise", "salt"), "Unknown noise 'salt'"),
        (("--rate", 1), "between 0 and 1"),
        (("--noise-from", "conv9"), "choose from conv1"),
        (("--augment", "blur"), "Unknown augmentation 'blur'"),
        (("--net", "hf:any", "--optimiser", "muon"), "would wipe out pretrained"),
        (("--freeze",), "needs a pretrained backbone"),
        (("--net", "lenet-all-mc"), "needs --size 16"),
        (("--classes", "a,b"), "--classes names the numbered classes"),
        (("--from", "nowhere"), "--from needs a folder"),
    ],
)
def test_a_bad_option_is_named(digits, tmp_path, options, cause):
    assert cause in demur("train", digits, "--out", tmp_path / "out", *options)


def test_a_finished_bundle_is_never_overwritten(trained, digits):
    assert "already holds a bundle" in demur("train", digits, "--out", trained)


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA works here")
def test_training_on_cuda_never_falls_back(digits, tmp_path):
    assert "cannot use CUDA" in demur("train", digits, "--out", tmp_path, "--device", "cuda")
