"""The network of S. M. Murray's thesis (2018), with no activation after its convolutions.

On a CPU it trains with cheaper, exact forms of its layers. Their maps are (height, width, image,
channel), so that every step is a matrix product or a pass over long rows, and the work goes one
strip at a time, which keeps it in the processor's cache.
"""

from collections import OrderedDict
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from demur.runtime.rewrites.transforms import fourier_basis
from demur_training.networks.layers import Noise, Normalise, UnitNoise, noise_by_layer, random_mask

LAYERS = ("conv1", "conv2", "dense1", "dense2")
FILTERS = 192
HIDDEN = 1000


class LeNet(nn.Sequential):
    """Uses the cheaper layers where they apply. Export sees the plain layers."""

    def forward(self, pixels: Tensor) -> Tensor:
        normalise, first, second, flatten, hidden, output = self
        (conv1, noise1, _), (conv2, noise2, _) = first.children(), second.children()
        if (
            isinstance(conv1, nn.Conv2d)
            and isinstance(conv2, nn.Conv2d)
            and pixels.shape[2] % 4 == pixels.shape[3] % 4 == 0
            and pixels.is_cpu
            and not has_torch_function((pixels,))
        ):
            maps = second_block(first_block(normalise(pixels), conv1, noise1), conv2, noise2)
            maps = maps.permute(2, 3, 0, 1)
        else:
            maps = second(first(normalise(pixels)))
        logits: Tensor = output(hidden(flatten(maps)))
        return logits


def lenet(
    normalise: Normalise, side: int, classes: int, noise: Noise, noise_from: str
) -> nn.Sequential:
    noise_of = noise_by_layer(LAYERS, noise, noise_from)
    last_side = ((side - 4) // 2 - 4) // 2

    def weighted(name: str, layer: nn.Conv2d | nn.Linear) -> nn.Module:
        # Keras's defaults, which Murray used.
        nn.init.xavier_uniform_(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
        return noise_of[name].on_weights(layer)

    def convolution(name: str, inputs: int) -> nn.Sequential:
        layer = weighted(name, nn.Conv2d(inputs, FILTERS, 5))
        return nn.Sequential(layer, noise_of[name].on_units(), nn.MaxPool2d(2))

    return LeNet(
        OrderedDict(
            normalise=normalise,
            conv1=convolution("conv1", normalise.mean.numel()),
            conv2=convolution("conv2", FILTERS),
            flatten=nn.Flatten(),
            dense1=nn.Sequential(
                weighted("dense1", nn.Linear(FILTERS * last_side**2, HIDDEN)),
                nn.ReLU(),
                noise_of["dense1"].on_units(),
            ),
            dense2=weighted("dense2", nn.Linear(HIDDEN, classes)),
        )
    )


class _MaskAndPool(torch.autograd.Function):
    """The largest of `corners * mask` along the first axis, without pooling's int64 indices."""

    @staticmethod
    def forward(ctx: Any, corners: Tensor, mask: Tensor) -> Tensor:
        masked = corners * mask
        pooled = masked.amax(0)
        if ctx.needs_input_grad[0]:
            winners = masked.eq_(pooled)
            ties = winners.sum(0)
            ctx.save_for_backward(winners.mul_(mask), ties)
        return pooled

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        slopes, ties = ctx.saved_tensors
        return slopes * (gradients[0] / ties), None


def _mask_and_pool(corners: Tensor, noise: nn.Module) -> Tensor:
    if not isinstance(noise, UnitNoise):
        return corners.amax(0)
    mask = random_mask(corners.detach(), noise.distribution, noise.rate)
    pooled: Tensor = _MaskAndPool.apply(corners, mask)  # type: ignore[no-untyped-call]
    return pooled


def first_block(images: Tensor, convolution: nn.Conv2d, noise: nn.Module) -> Tensor:
    """Convolution, noise and 2 by 2 pooling of (N, C, H, W) images."""
    assert convolution.bias is not None
    planes = images.permute(1, 2, 3, 0).contiguous()
    windows = planes.unfold(1, convolution.kernel_size[0], 1)
    windows = windows.unfold(2, convolution.kernel_size[1], 1)
    # (pooled row, channel, tap row, tap column, corner row, corner column, pooled column, image)
    windows = windows.unfold(1, 2, 2).unfold(2, 2, 2).permute(1, 0, 4, 5, 6, 7, 2, 3)
    weights = convolution.weight.flatten(1).T
    rows = []
    for strip in windows:
        corners = strip.reshape(len(weights), -1).T @ weights
        corners = corners.add_(convolution.bias).view(4, -1, len(images), weights.shape[1])
        rows.append(_mask_and_pool(corners, noise))
    return torch.stack(rows)


def second_block(maps: Tensor, convolution: nn.Conv2d, noise: nn.Module) -> Tensor:
    """Convolution, noise and pooling of maps with even sides, in the Fourier domain."""
    assert convolution.bias is not None
    height, width, images, inputs = maps.shape
    outputs, _, *kernel_size = convolution.weight.shape
    columns, data, taps, rows_back, columns_back = _basis(*kernel_size, height, width)
    kernel = convolution.weight.permute(2, 3, 1, 0).reshape(-1, inputs * outputs)
    pairs = (columns @ maps.view(height, -1)).view(len(data), 2 * width, -1)
    results = []
    for pair, into_basis, into_weights, back in zip(pairs, data, taps, rows_back, strict=True):
        products = torch.bmm(
            (into_basis @ pair).view(-1, images, inputs),
            (into_weights @ kernel).view(-1, inputs, outputs),
        )
        results.append(back @ products.flatten(1))
    convolved = columns_back @ torch.stack(results).view(height, -1)
    convolved = convolved.view(len(convolved) // 2, 2, -1, 2, images, outputs) + convolution.bias
    return _mask_and_pool(convolved.permute(1, 3, 0, 2, 4, 5).flatten(0, 1), noise)


@cache
def _basis(*sizes: int) -> tuple[Tensor, ...]:
    (columns, data), taps, (rows_back, columns_back) = fourier_basis(*sizes)
    parts = (columns[0], data, taps.reshape(*data.shape[:2], -1), rows_back, columns_back[0])
    return tuple(torch.tensor(part, dtype=torch.float32).contiguous() for part in parts)
