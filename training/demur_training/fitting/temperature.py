"""Temperature scaling: one factor on the logits, against over- or underconfidence."""

import math

import torch
from scipy import optimize
from torch import Tensor, nn

# Validation images without an error would otherwise ask for endless confidence.
FACTORS = (0.25, 2)


def best_factor(logits: Tensor, labels: Tensor) -> float:
    """For logits of shape (draws, images, classes): the likeliest under the draws' mean."""

    def loss(log_factor: float) -> float:
        draws = (logits.double() * math.exp(log_factor)).log_softmax(2)
        return -float(draws[:, torch.arange(len(labels)), labels].logsumexp(0).mean())

    bounds = [math.log(factor) for factor in FACTORS]
    return math.exp(optimize.minimize_scalar(loss, bounds=bounds, method="bounded").x)


@torch.no_grad()
def scale_logits(network: nn.Module, factor: float) -> None:
    """In the last layer's weights, so that a bundle needs no field for it."""
    *_, last = network.children()
    for weights in last.parameters():
        weights.mul_(factor)
