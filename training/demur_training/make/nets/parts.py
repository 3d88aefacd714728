"""Pieces that the networks share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from demur_training.make.nets.noise import NO_NOISE, Noise


class Normalise(nn.Module):
    """Standardise [0, 1] pixels inside the network, so that serving cannot get it wrong."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std


class Pointwise(nn.Conv2d):
    """A dense layer at every position. Optimisers treat it as a dense layer."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1)


def noise_by_layer(layers: Sequence[str], noise: Noise, first: str) -> dict[str, Noise]:
    """Give `noise` to the layer called `first` and to every later one."""
    start = layers.index(first)
    return {name: noise if index >= start else NO_NOISE for index, name in enumerate(layers)}
