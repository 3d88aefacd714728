"""The last layer of a regression network."""

import math

import torch
from torch import Tensor, nn

# Of the log of the noise's variance, where the labels' own variance is 1.
LOG_VARIANCES = (-12, 6)


class InLabelUnits(nn.Module):
    """From two standardised outputs to the value and the log of its noise's variance."""

    scale: Tensor
    offset: Tensor

    def __init__(self, mean: float, deviation: float) -> None:
        super().__init__()
        self.register_buffer("scale", torch.tensor([deviation, 1.0]))
        self.register_buffer("offset", torch.tensor([mean, 2 * math.log(deviation)]))

    def forward(self, outputs: Tensor) -> Tensor:
        # An image unlike any other could otherwise have a variance that overflows.
        bounded = torch.cat([outputs[:, :1], outputs[:, 1:].clamp(*LOG_VARIANCES)], 1)
        return bounded.float() * self.scale + self.offset
