import pytest
import torch

from demur_training.networks.layers import Noise
from demur_training.tasks.classification.fitting import FACTORS, best_factor, scale_logits


@pytest.mark.parametrize("true_factor", [0.5, 1, 1.5])
def test_the_factor_that_made_the_labels_is_found(true_factor):
    torch.manual_seed(0)
    logits = 2 * torch.randn(20_000, 5) + torch.randn(3, 20_000, 5)
    labels = torch.multinomial((true_factor * logits).softmax(2).mean(0), 1)[:, 0]
    assert best_factor(logits, labels) == pytest.approx(true_factor, rel=0.07)


def test_without_errors_the_factor_stays_bounded():
    logits = torch.tensor([[[1.0, 0.0], [0.0, 1.0]]])
    assert 1 < best_factor(logits, torch.tensor([0, 1])) <= FACTORS[1]


@pytest.mark.parametrize("family", ["none", "gaussian-dropconnect"])
def test_scaling_multiplies_every_logit(family):
    last = Noise(family, 0.2).on_weights(torch.nn.Linear(4, 3))
    network, inputs = torch.nn.Sequential(torch.nn.Linear(2, 4), last).eval(), torch.randn(5, 2)
    torch.manual_seed(0)
    before = network(inputs)
    scale_logits(network, 0.5)
    torch.manual_seed(0)
    assert torch.allclose(network(inputs), before / 2)
