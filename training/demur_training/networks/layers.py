"""The layers that the networks share: five families of noise, each of mean 1, and normalising."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from demur.core.errors import OptionError

Distribution = Literal["bernoulli", "gaussian"]
Target = Literal["units", "weights"]

# Each family's distribution on (units, weights).
FAMILIES: dict[str, tuple[Distribution | None, Distribution | None]] = {
    "bernoulli-dropout": ("bernoulli", None),
    "gaussian-dropout": ("gaussian", None),
    "bernoulli-dropconnect": (None, "bernoulli"),
    "gaussian-dropconnect": (None, "gaussian"),
    "spike-and-slab": ("bernoulli", "gaussian"),
    "none": (None, None),
}

# With one weight mask a batch, batch norm would cancel in training a shift that prediction keeps.
WEIGHT_MASKS_PER_BATCH = 4


def random_mask(like: Tensor, distribution: Distribution, rate: float) -> Tensor:
    """A mask with the shape, type and memory layout of `like`."""
    if distribution == "gaussian":
        return torch.randn_like(like).mul_((rate / (1 - rate)) ** 0.5).add_(1)
    # Four 16-bit numbers from each random word cost far less than torch's own `bernoulli_`.
    numbers = _random_words((like.numel() + 3) // 4, like.device).view(torch.int16)
    mask = torch.empty_like(like)
    cut = min(round(rate * 2**16), 2**16 - 1) - 2**15
    return mask.copy_(numbers.ge_(cut).as_strided(mask.shape, mask.stride())).mul_(1 / (1 - rate))


def _random_words(count: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(count, dtype=torch.int64, device=device).random_(-(2**63), None)
    # NumPy's generator is several times faster, and torch's seed still decides the result.
    words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(count)
    return torch.from_numpy(words.view(np.int64))


def multiply_by_noise(
    values: Tensor,
    target: Target,
    distribution: Distribution,
    rate: float,
    by_channel: bool = False,
) -> Tensor:
    """Multiply by a fresh mask. Export intercepts this call to feed in masks of its own.

    `by_channel` gives all the positions of an (N, C, H, W) map one value.
    """
    if has_torch_function((values,)):
        fed: Tensor = handle_torch_function(
            multiply_by_noise, (values,), values, target, distribution, rate, by_channel
        )
        return fed
    like = values.new_empty(*values.shape[:2], 1, 1) if by_channel else values.detach()
    return values * random_mask(like, distribution, rate)


class UnitNoise(nn.Module):
    """Dropout that stays on in prediction."""

    def __init__(self, distribution: Distribution, rate: float, by_channel: bool = False) -> None:
        super().__init__()
        self.distribution: Distribution = distribution
        self.rate, self.by_channel = rate, by_channel

    def forward(self, units: Tensor) -> Tensor:
        return multiply_by_noise(units, "units", self.distribution, self.rate, self.by_channel)


class WeightNoise(nn.Module):
    """DropConnect on a convolution or a dense layer; it stays on in prediction."""

    def __init__(
        self, layer: nn.Conv2d | nn.Linear, distribution: Distribution, rate: float
    ) -> None:
        super().__init__()
        self.layer = layer
        self.distribution: Distribution = distribution
        self.rate = rate

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return self._apply_one_draw(inputs)
        return torch.cat([self._apply_one_draw(x) for x in inputs.chunk(WEIGHT_MASKS_PER_BATCH)])

    def _apply_one_draw(self, inputs: Tensor) -> Tensor:
        layer = self.layer
        weight = multiply_by_noise(layer.weight, "weights", self.distribution, self.rate)
        if isinstance(layer, nn.Linear):
            return functional.linear(inputs, weight, layer.bias)
        return functional.conv2d(
            inputs, weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups
        )


@dataclass(frozen=True)
class Noise:
    """A family of noise and its rate. Its methods make the layers that apply it."""

    family: str
    rate: float

    def __post_init__(self) -> None:
        if self.family not in FAMILIES:
            raise OptionError(f"Unknown noise '{self.family}'; choose from {', '.join(FAMILIES)}.")
        if self.family != "none" and not 0 < self.rate < 1:
            raise OptionError(f"The noise rate must lie between 0 and 1, not {self.rate}.")

    def on_units(self) -> nn.Module:
        distribution = FAMILIES[self.family][0]
        return UnitNoise(distribution, self.rate) if distribution else nn.Identity()

    def on_channels(self) -> nn.Module:
        """Dropout of whole maps, whose masks fit an image of any size."""
        distribution = FAMILIES[self.family][0]
        return UnitNoise(distribution, self.rate, True) if distribution else nn.Identity()

    def on_weights(self, layer: nn.Conv2d | nn.Linear) -> nn.Module:
        distribution = FAMILIES[self.family][1]
        return WeightNoise(layer, distribution, self.rate) if distribution else layer


NO_NOISE = Noise("none", 0.0)


def split_at_noise(network: nn.Sequential) -> tuple[nn.Sequential, nn.Sequential]:
    """The stages before the first one with noise, and the rest."""
    stages = list(network)
    noisy = (
        index
        for index, stage in enumerate(stages)
        if any(isinstance(layer, UnitNoise | WeightNoise) for layer in stage.modules())
    )
    first = next(noisy, len(stages) - 1)
    return nn.Sequential(*stages[:first]), nn.Sequential(*stages[first:])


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
