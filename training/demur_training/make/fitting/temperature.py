"""Temperature scaling: one factor on the logits, against over- or underconfidence."""

import math

import torch
from scipy import optimize
from torch import Tensor, nn

# Without bounds, validation images that are all right would push the factor to infinity.
FACTORS = (0.25, 2)


def best_factor(logits: Tensor, labels: Tensor) -> float:
    """The factor on (draws, images, classes) logits that makes the labels most probable."""

    def loss(log_factor: float) -> float:
        draws = (logits.double() * math.exp(log_factor)).log_softmax(2)
        return -float(draws[:, torch.arange(len(labels)), labels].logsumexp(0).mean())

    bounds = [math.log(factor) for factor in FACTORS]
    return math.exp(optimize.minimize_scalar(loss, bounds=bounds, method="bounded").x)


@torch.no_grad()
def scale_logits(network: nn.Module, factor: float) -> None:
    """Multiply the last layer's weights by `factor`, so that a bundle need not store it."""
    *_, last = (layer for layer in network.modules() if isinstance(layer, nn.Linear))
    for weights in last.parameters():
        weights.mul_(factor)
