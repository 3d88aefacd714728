"""A padded 3 by 3 convolution that trains in about half the time on a CPU without bfloat16.

Winograd's F(4x4, 3x3) takes 36 products for each 144 of the plain form.
"""

from functools import cache

import torch
from torch import Tensor, nn

TILE, POINTS = 4, 6
# Past this side the transforms, whose matrices are dense, cost what the products save.
LARGEST_SIDE = 8
# Fewer images do not repay transforming the weights.
FEWEST_IMAGES = 64

# The polynomials are evaluated at 0, 1, -1, 2, -2 and infinity.
_DATA = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_TAPS_TIMES_24 = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))
_BACK = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


class WinogradConv(nn.Conv2d):
    """Outside training it is the plain layer, which is what export sees."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        images, _, height, width = maps.shape
        pays = height == width <= LARGEST_SIDE and width % TILE == 0 and images >= FEWEST_IMAGES
        # bfloat16 has too few digits for the transforms.
        if self.training and pays and maps.is_cpu and not torch.is_autocast_enabled("cpu"):
            return _convolve(maps, self.weight)
        return super().forward(maps)


def _convolve(maps: Tensor, kernel: Tensor) -> Tensor:
    images, inputs, side, _ = maps.shape
    data, taps, back = _basis(side)
    weights = (taps @ kernel.permute(2, 3, 1, 0).reshape(9, -1)).view(POINTS, POINTS, inputs, -1)
    rows = data @ maps.permute(2, 3, 0, 1).reshape(side, -1)
    results = []
    # One point at a time, which keeps the work in the processor's cache.
    for row, weight in zip(rows.view(POINTS, side // TILE, side, -1), weights, strict=True):
        tiles = (data @ row.transpose(0, 1).reshape(side, -1)).view(POINTS, -1, inputs)
        result = back @ torch.bmm(tiles, weight).view(len(data), -1)
        results.append(result.view(side, side // TILE, -1).transpose(0, 1))
    convolved = (back @ torch.stack(results).view(len(data), -1)).view(side, side, images, -1)
    return convolved.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


@cache
def _basis(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """The transforms of a whole row, with its padding folded in, and that of the kernel."""
    tiles = side // TILE
    data, back = torch.zeros(POINTS, tiles, side + 2), torch.zeros(side, POINTS, tiles)
    for tile, start in enumerate(range(0, side, TILE)):
        data[:, tile, start : start + POINTS] = torch.tensor(_DATA)
        back[start : start + TILE, :, tile] = torch.tensor(_BACK)
    taps = torch.tensor(_TAPS_TIMES_24) / 24
    return data[..., 1:-1].reshape(-1, side).contiguous(), taps.kron(taps), back.flatten(1)
