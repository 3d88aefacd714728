import pytest
import torch

from demur_training.networks.batches import AUGMENTATIONS, augment
from demur_training.networks.layers import FAMILIES, Noise, Normalise, random_mask
from demur_training.networks.recipes import RECIPES
from demur_training.networks.tracing import find_sites
from tests.support.networks import check_learns_and_exports

NOISY = [family for family in FAMILIES if family != "none"]


def build(net, family="bernoulli-dropout", side=16, noise_from=None):
    torch.manual_seed(0)
    recipe, normalise = RECIPES[net], Normalise([0.5] * 3, [0.25] * 3)
    noise = Noise(family, recipe.rate)
    return recipe.build(normalise, side, 10, noise, noise_from or recipe.noise_from)


@pytest.mark.parametrize("distribution", ["bernoulli", "gaussian"])
@pytest.mark.parametrize("rate", [0.05, 0.5, 0.8])
def test_training_masks_have_mean_one_and_the_stated_variance(distribution, rate):
    torch.manual_seed(0)
    like = torch.empty(65, 33, 21, 21).contiguous(memory_format=torch.channels_last)
    mask = random_mask(like, distribution, rate)
    assert mask.stride() == like.stride()
    assert float(mask.mean()) == pytest.approx(1, abs=0.01)
    assert float(mask.var()) == pytest.approx(rate / (1 - rate), rel=0.02)


@pytest.mark.parametrize("family", NOISY)
@pytest.mark.parametrize("net", [net for net in RECIPES if not RECIPES[net].origin])
def test_each_family_learns_exports_and_matches_torch(net, family, tmp_path):
    check_learns_and_exports(build(net, family), 16, FAMILIES[family], tmp_path)


def test_the_thesis_network_is_the_thesis_network():
    network = build("lenet-all-mc", side=32)
    shapes = [tuple(weight.shape) for weight in network.parameters() if weight.ndim > 1]
    assert shapes == [(192, 3, 5, 5), (192, 192, 5, 5), (1000, 4800), (10, 1000)]
    assert sum(isinstance(layer, torch.nn.ReLU) for layer in network.modules()) == 1
    sites = find_sites(network.eval(), torch.zeros(2, 3, 32, 32))
    assert [site.shape for site in sites] == [(192, 28, 28), (192, 10, 10), (1000,)]
    assert {site.rate for site in sites} == {0.5}


@pytest.mark.parametrize(("layer", "sites"), [("conv1", 8), ("conv7", 2), ("conv8", 1)])
def test_noise_from_moves_the_first_dropout(layer, sites):
    network = build("compact", noise_from=layer).eval()
    assert len(find_sites(network, torch.zeros(2, 3, 16, 16))) == sites


@pytest.mark.parametrize("side", [8, 9, 28, 57, 224])
def test_compact_takes_any_size(side):
    assert build("compact", side=side)(torch.rand(2, 3, side, side)).shape == (2, 10)


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_an_augmentation_changes_some_images_and_keeps_their_form(name):
    torch.manual_seed(0)
    images = torch.rand(64, 3, 12, 12)
    changed = augment(images, [name])
    assert changed.shape == images.shape
    assert 0 <= changed.min() <= changed.max() <= 1
    count = (changed != images).flatten(1).any(1).sum()
    assert count == 64 if name in ("zoom", "light") else 0 < count < 64
