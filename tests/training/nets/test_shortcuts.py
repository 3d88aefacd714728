"""The thesis's network trains in a cheaper form. Torch's own layers are the oracle."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from demur_training.networks import lenet as shortcuts
from demur_training.networks.layers import NO_NOISE, Normalise, UnitNoise
from demur_training.networks.lenet import lenet


def assert_same_gradients(first, second, parameters):
    torch.testing.assert_close(first, second, atol=1e-4, rtol=1e-4)
    direction = torch.randn_like(first)
    found, expected = (torch.autograd.grad(out, parameters, direction) for out in (first, second))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm()


@pytest.mark.parametrize(("side", "channels"), [(32, 3), (28, 1), (18, 3)])
def test_the_network_gives_the_plain_logits_and_gradients(side, channels):
    torch.manual_seed(0)
    network = lenet(Normalise([0.5] * channels, [0.25] * channels), side, 4, NO_NOISE, "conv1")
    for bias in (weights for weights in network.parameters() if weights.ndim == 1):
        nn.init.normal_(bias, std=0.1)
    pixels = torch.rand(3, channels, side, side)
    plain = nn.Sequential.forward(network, pixels)
    assert_same_gradients(network(pixels), plain, list(network.parameters()))


@pytest.mark.parametrize("distribution", ["bernoulli", "gaussian"])
def test_masks_come_before_pooling_and_ties_share_one_gradient(distribution, monkeypatch):
    torch.manual_seed(0)
    masks, draw = [], shortcuts.random_mask
    monkeypatch.setattr(shortcuts, "random_mask", lambda *a: masks.append(draw(*a)) or masks[-1])
    convolution, pixels = nn.Conv2d(3, 8, 5), torch.rand(2, 3, 12, 12)
    pixels[1] = 0.3
    found = shortcuts.first_block(pixels, convolution, UnitNoise(distribution, 0.5))
    # From (pooled row, corner row, corner column, pooled column, image, channel).
    mask = torch.stack(masks).view(4, 2, 2, 4, 2, 8).permute(4, 5, 0, 1, 3, 2).reshape(2, 8, 8, 8)
    plain = functional.max_pool2d(convolution(pixels) * mask, 2)
    assert_same_gradients(found.permute(2, 3, 0, 1), plain, list(convolution.parameters()))


def test_it_runs_in_bfloat16():
    torch.manual_seed(0)
    network = lenet(Normalise([0.5], [0.25]), 16, 4, NO_NOISE, "conv1")
    pixels = torch.rand(2, 1, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        rough = network(pixels)
    rough.sum().backward()
    exact = network(pixels)
    assert (rough - exact).norm() < 0.05 * exact.norm()
    assert all(weights.grad.isfinite().all() for weights in network.parameters())
