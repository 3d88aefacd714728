"""A ResNet-18 trained on ImageNet: whole, or its first three stages under the head of `compact`.

The fourth stage holds three quarters of the weights, and would see only 2 by 2 positions of a
small image.
"""

from collections import OrderedDict
from functools import cache

import torch
from torch import Tensor, nn

from demur.core.errors import OptionError
from demur_training.extras import require_extra
from demur_training.networks.compact import head
from demur_training.networks.layers import Noise, Normalise, noise_by_layer
from demur_training.networks.pretrained import under_dense_head

SOURCE = "timm/resnet18.a1_in1k"
ORIGIN = (
    f"`{SOURCE}` (Apache-2.0), which Ross Wightman, Hugo Touvron and Hervé Jégou trained on "
    "ImageNet"
)
LAYERS = ("features", "conv", "dense")
WIDTHS = (64, 128, 256, 512)
# Smaller images are seen as if enlarged twofold, since the stages shrink them sixteenfold.
SMALLEST_PLAIN_SIDE = 64
# The rest are for Winograd's convolution.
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


class Block(nn.Module):
    """A residual block. Its attributes are named as in the file of pretrained weights."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        same = inputs == width
        self.conv1 = (
            WinogradConv(width, width) if same else nn.Conv2d(inputs, width, 3, 2, 1, bias=False)
        )
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = WinogradConv(width, width)
        self.bn2 = nn.BatchNorm2d(width)
        self.downsample = nn.Sequential()
        if not same:
            self.downsample.extend(
                [nn.Conv2d(inputs, width, 1, 2, bias=False), nn.BatchNorm2d(width)]
            )

    def forward(self, maps: Tensor) -> Tensor:
        change: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu_()))
        return change.add_(self.downsample(maps)).relu_()


def download_weights() -> dict[str, Tensor]:
    require_extra("hf")
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    try:
        return load_file(hf_hub_download(SOURCE, "model.safetensors"))
    except OSError as error:
        cause = str(error).strip().splitlines()[0]
        raise OptionError(f"resnet's weights, {SOURCE}, cannot be fetched: {cause}") from error


def _stem(weights: dict[str, Tensor], channels: int, enlarge: bool) -> nn.Sequential:
    """The first convolution and its batch norm as one layer. Training it would cost much."""
    scale = weights["bn1.weight"] / (weights["bn1.running_var"] + 1e-5).sqrt()
    kernel = weights["conv1.weight"] * scale.view(-1, 1, 1, 1)
    if channels == 1:
        kernel = kernel.sum(1, keepdim=True)
    if enlarge:
        # Seven taps half a pixel apart, each shared between the pixels beside it.
        shares = (1 - (torch.arange(-2, 3)[:, None] - torch.arange(-3, 4) / 2).abs()).relu()
        kernel = shares @ kernel @ shares.T
    side = kernel.shape[2]
    conv = nn.Conv2d(channels, len(kernel), side, stride=1 if enlarge else 2, padding=side // 2)
    bias = weights["bn1.bias"] - scale * weights["bn1.running_mean"]
    conv.load_state_dict({"weight": kernel, "bias": bias})
    return nn.Sequential(conv, nn.MaxPool2d(3, 2, 1), nn.ReLU()).requires_grad_(False)


def pretrained_layers(
    channels: int, widths: tuple[int, ...], enlarge: bool = False
) -> tuple[nn.Sequential, nn.Sequential]:
    """The stem, and a stage for each width."""
    weights = download_weights()
    stages, inputs = nn.Sequential(), widths[0]
    for number, width in enumerate(widths, start=1):
        stages.add_module(
            f"layer{number}", nn.Sequential(Block(inputs, width), Block(width, width))
        )
        inputs = width
    stages.load_state_dict({name: weights[name] for name in stages.state_dict()})
    return _stem(weights, channels, enlarge), stages


def trunk(normalise: Normalise, side: int, widths: tuple[int, ...]) -> dict[str, nn.Module]:
    stem, stages = pretrained_layers(normalise.mean.numel(), widths, side < SMALLEST_PLAIN_SIDE)
    return {"normalise": normalise, "stem": stem, "stages": stages}


def resnet(
    normalise: Normalise, side: int, classes: int, noise: Noise, noise_from: str
) -> nn.Sequential:
    noise_of, first = noise_by_layer(LAYERS, noise, noise_from), trunk(normalise, side, WIDTHS[:3])
    conv, pool, dense = head(WIDTHS[2], classes, noise_of["conv"], noise_of["dense"])
    features = noise_of["features"].on_units()
    return nn.Sequential(OrderedDict(**first, features=features, conv=conv, pool=pool, dense=dense))


def resnet18(
    normalise: Normalise, side: int, classes: int, noise: Noise, noise_from: str
) -> nn.Sequential:
    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    backbone = nn.Sequential(OrderedDict(**trunk(normalise, side, WIDTHS), pool=pool))
    return under_dense_head(backbone, WIDTHS[-1], classes, noise, noise_from)


class WinogradConv(nn.Conv2d):
    """A padded 3 by 3 convolution that trains in about half the time on a CPU without bfloat16.

    Winograd's F(4x4, 3x3) takes 36 products for each 144 of the plain form. Outside training it is
    the plain layer, which is what export sees.
    """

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
