"""A model of timm gives its own answers in a bundle.

The `dev` extra leaves timm out. `scripts/test-timm` installs it and runs these.
"""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import demur
from demur.images import read_pixels
from demur_training.make.importing.hub_files import ModelFiles
from tests.support import data
from tests.support.hub_models import probabilities, refusal, write_photographs

pytestmark = pytest.mark.timm


@pytest.fixture(scope="module", autouse=True)
def _importable_torchvision():
    """Beside a CPU build of torch, PyPI's torchvision cannot load its compiled operators.

    timm uses none of them, but torchvision imports only if these two have been declared.
    """
    try:
        torch.ops.load_library(Path(find_spec("torchvision").origin).with_name("_C.so"))
    except OSError:
        arguments = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        for operator in ("nms", "qnms"):
            torch.library.define(f"torchvision::{operator}", arguments)


def save(folder, classes=3, channels=3, labels=None, **settings):
    """Return a tiny model that timm saved in this folder, and timm's transform for it."""
    import timm.data
    from timm.models._hub import save_for_hf

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=classes, in_chans=channels, drop_rate=0.5)
    if classes:
        torch.nn.init.normal_(model.get_classifier().weight, std=3)
    settings = {"input_size": (channels, 32, 32), "crop_pct": 0.85, **settings}
    names = {"label_names": labels} if labels else {}
    save_for_hf(model, folder, names, safe_serialization=True, data_config=settings)
    loaded = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    return loaded, timm.data.create_transform(**timm.data.resolve_model_data_config(loaded))


def load(folder):
    from demur_training.make.importing.hub_timm import load_timm

    return load_timm(ModelFiles.in_folder(folder), None)


def test_a_saved_model_keeps_its_answers_and_names(tmp_path):
    model, transform = save(tmp_path / "model", labels=["nut", "bolt", "nut"])
    assert data.demur("import", tmp_path / "model", "--out", tmp_path / "out") is None
    bundle, files = demur.load(tmp_path / "out"), write_photographs(tmp_path)
    assert bundle.classes == ("nut (0)", "bolt", "nut (2)")
    served = probabilities(bundle, files)
    with torch.no_grad():
        own = model(torch.stack([transform(Image.open(file)) for file in files])).softmax(1)
    assert np.abs(served - own.numpy()).max() < 1e-5 < 0.01 < served.std(0).max()


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize(
    ("size", "interpolation", "crop_pct"),
    [((3, 32, 32), "bicubic", 0.85), ((3, 24, 41), "bilinear", 1), ((1, 32, 32), "lanczos", 1.15)],
)
def test_pictures_get_timms_own_values(tmp_path, crop_mode, size, interpolation, crop_pct):
    settings = {"crop_mode": crop_mode, "interpolation": interpolation, "crop_pct": crop_pct}
    settings |= {"mean": (0.4, 0.5, 0.6)[: size[0]], "std": (0.2, 0.3, 0.4)[: size[0]]}
    _, transform = save(tmp_path, channels=size[0], input_size=size, **settings)
    found, rng = load(tmp_path).input, np.random.default_rng(0)
    for height, width in rng.integers(12, 200, (40, 2)):
        image = Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))
        theirs = transform(image.convert("L" if size[0] == 1 else "RGB")).permute(1, 2, 0)
        pixels = read_pixels(image, found.preprocessing)
        ours = (pixels / 255 - found.colours.mean) / found.colours.std
        assert np.abs(ours - theirs.numpy()).max() < 1e-5


def test_a_thousand_unnamed_classes_are_assumed_to_be_imagenets(tmp_path):
    save(tmp_path, classes=1000)
    model = load(tmp_path)
    assert model.classes[1] == "goldfish, Carassius auratus"
    assert "Assuming" in model.classes_note


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_classes": 0}, "a backbone with no classes"),
        ({"num_classes": 4, "model_args": {}}, "size mismatch"),
        ({"model_args": {"num_classes": 4}}, "two numbers of classes"),
        ({"architecture": "no_such_net"}, "no_such_net"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_the_weights_is_refused(tmp_path, changes, cause, capfd):
    save(tmp_path / "model")
    file = tmp_path / "model/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    assert cause in refusal(tmp_path / "model", tmp_path)
    assert capfd.readouterr().err == ""


def test_a_pickle_is_never_opened(tmp_path, monkeypatch):
    save(tmp_path / "model")
    (tmp_path / "model/pytorch_model.bin").write_bytes(b"not to be opened")
    assert load(tmp_path / "model").outputs == 3
    (tmp_path / "model/model.safetensors").unlink()
    assert "Demur opens no pickle" in refusal(tmp_path / "model", tmp_path)


def test_names_are_those_that_timm_lists():
    from demur_training.make.importing.hub_timm import repository_of

    assert repository_of("resnet18") == "timm/resnet18.a1_in1k"


@pytest.mark.parametrize("name", ["timm:resnet19", "timm:resnet18.no_tag", "timm:"])
def test_an_unknown_name_is_refused(tmp_path, name):
    assert "has no trained model" in refusal(name, tmp_path)


def test_a_timm_that_does_not_import_is_named(tmp_path, monkeypatch):
    (tmp_path / "timm.py").write_text("raise RuntimeError('operator nms does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    ours = ("demur_training.make.importing.hub_timm", "demur_training.networks.timm_models")
    for module in ("timm", "timm.data", *ours):
        monkeypatch.delitem(sys.modules, module, raising=False)
    assert "torchvision that was built for your torch" in refusal("timm:resnet18", tmp_path)


def test_a_backbone_of_timm_can_be_trained(tmp_path):
    save(tmp_path / "backbone")
    colours, out = data.write_colours(tmp_path / "data", 150, blur=5), tmp_path / "out"
    options = ("--net", f"timm:local-dir:{tmp_path / 'backbone'}", "--freeze", "--sweep-images", 0)
    assert data.demur("train", colours, "--out", out, *options) is None
    assert json.loads((out / "metrics.json").read_text())["accuracy"] > 0.8
    assert demur.load(out).bundle.manifest.preprocessing.scaling.library == "timm"
    assert str(tmp_path) not in (out / "MODEL_CARD.md").read_text()


def test_a_detector_gets_the_same_resnet_without_timm():
    import timm
    import transformers

    from demur_training.make.importing.hub_resnets import own_resnet, renamed

    theirs = timm.create_model("resnet18", features_only=True, out_indices=(2, 4)).eval()
    for weights in theirs.state_dict().values():
        weights += 0.01 * torch.rand(weights.shape) if weights.ndim == 1 else 0
    named = transformers.TimmBackboneConfig(backbone="resnet18", out_indices=[2, 4])
    ours = torch.nn.Module()
    ours.backbone = torch.nn.ModuleDict({"model": transformers.ResNetBackbone(own_resnet(named))})
    ours.load_state_dict(renamed(theirs.state_dict(prefix="backbone.model.")))
    pixels = torch.rand(1, 3, 45, 70)
    found = ours.eval().backbone.model(pixels).feature_maps
    torch.testing.assert_close(list(found), theirs(pixels))
