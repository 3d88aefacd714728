"""`--net resnet` against transformers' own ResNet, whose weights replace the download."""

import json
import re

import pytest
import torch
from torch.nn import functional
from transformers import ResNetConfig, ResNetModel

from demur.core.errors import OptionError
from demur_training.make.training.checkpoints import CHECKPOINT, read_checkpoint
from demur_training.networks import resnet
from demur_training.networks.exporting import round_to_half
from demur_training.networks.layers import FAMILIES, NO_NOISE, Noise, Normalise
from demur_training.networks.resnet import WinogradConv
from tests.support.data import demur, write_digits
from tests.support.networks import check_learns_and_exports

RENAMES = {
    r"embedder.embedder.convolution": "conv1",
    r"embedder.embedder.normalization": "bn1",
    r"encoder.stages.(\d).layers": lambda found: f"layer{int(found[1]) + 1}",
    r"layer\.(\d).convolution": lambda found: f"conv{int(found[1]) + 1}",
    r"layer\.(\d).normalization": lambda found: f"bn{int(found[1]) + 1}",
    r"shortcut.convolution": "downsample.0",
    r"shortcut.normalization": "downsample.1",
}


@pytest.fixture
def oracle(monkeypatch):
    torch.manual_seed(0)
    config = ResNetConfig(hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, layer_type="basic")
    model, weights = ResNetModel(config).eval(), {}
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("var", "weight")) else (-0.3, 0.3)))
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    monkeypatch.setattr(resnet, "download_weights", lambda: weights)
    return model


def build(side, channels=3, noise=NO_NOISE):
    return resnet.resnet(Normalise([0] * channels, [1] * channels), side, 10, noise, "features")


@torch.no_grad()
@pytest.mark.parametrize("channels", [1, 3])
def test_the_trunk_starts_as_the_pretrained_stages(oracle, channels):
    images, network = torch.randn(2, channels, 64, 64), build(64, channels).eval()
    expected = oracle(images.expand(-1, 3, -1, -1), output_hidden_states=True)
    assert torch.allclose(
        network.stages(network.stem(images)), expected.hidden_states[3], atol=1e-3
    )
    whole = resnet.resnet18(network.normalise, 64, 10, NO_NOISE, "features").eval()
    assert torch.allclose(whole.backbone(images), expected.pooler_output.flatten(1), atol=1e-2)


@torch.no_grad()
def test_a_small_image_is_seen_as_if_enlarged(oracle):
    # With a blank border, it makes no difference whether padding comes before enlarging or after.
    images = functional.pad(torch.randn(2, 3, 30, 30), (1, 1, 1, 1))
    enlarged = functional.interpolate(images, size=63, mode="bilinear", align_corners=True)
    assert torch.allclose(build(32).stem(images), oracle.embedder(enlarged), atol=1e-4)


@pytest.mark.parametrize("side", [17, 28, 63, 64, 224])
def test_it_takes_any_size_from_its_smallest(oracle, side):
    assert build(side)(torch.rand(2, 3, side, side)).shape == (2, 10)


def test_it_exports_with_noise_on_units_and_weights(oracle, tmp_path):
    network = build(20, noise=Noise("spike-and-slab", 0.2))
    check_learns_and_exports(network, 20, FAMILIES["spike-and-slab"], tmp_path)


def test_it_trains_with_a_frozen_stem_and_a_temperature(oracle, tmp_path, capsys):
    data = write_digits(tmp_path / "data", lambda index, label: label < 3 and index < 900)
    out, options = tmp_path / "out", ("--net", "resnet", "--sweep-images", 0, "--samples", 5)
    assert "needs --size 17" in demur("train", data, "--out", out, *options)
    quick = ("--size", 17, "--epochs", 2, "--batch-size", 16, "--augment", "none")
    assert demur("train", data, "--out", out, *options, *quick) is None
    assert "Temperature" in capsys.readouterr().err
    assert json.loads((out / "metrics.json").read_text())["accuracy"] > 0.8
    assert resnet.SOURCE in (out / "MODEL_CARD.md").read_text()
    best = read_checkpoint(out / CHECKPOINT)["best"]
    assert torch.equal(best["stem.0.weight"], build(17, channels=1).stem[0].weight)
    stored = sum(file.stat().st_size for file in out.glob("*.onnx"))
    assert stored < 2.3 * sum(tensor.numel() for tensor in best.values())


@torch.no_grad()
def test_rounding_folds_batch_norm_and_barely_moves_the_logits(oracle):
    images, network = torch.randn(2, 3, 32, 32), build(32).eval()
    before = network(images)
    round_to_half(network)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.modules())
    assert (network(images) - before).abs().max() < 0.005 * before.abs().max()


def test_weights_that_cannot_be_fetched_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(OptionError, match=f"{resnet.SOURCE}, cannot be fetched"):
        build(32)


@pytest.mark.parametrize("side", [4, 8])
def test_winograds_form_gives_the_plain_values_and_gradients(side):
    torch.manual_seed(0)
    layer, maps = WinogradConv(5, 7), torch.randn(64, 5, side, side, requires_grad=True)
    slopes = torch.randn(64, 7, side, side)
    found, expected = layer(maps), functional.conv2d(maps, layer.weight, padding=1)
    assert "Convolution" not in found.grad_fn.name()
    assert torch.allclose(found, expected, atol=1e-4)
    gradients = (torch.autograd.grad(y, (maps, layer.weight), slopes) for y in (found, expected))
    for ours, plain in zip(*gradients, strict=True):
        assert torch.allclose(ours, plain, atol=2e-3)
