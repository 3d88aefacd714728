"""A ResNet-18 trained on ImageNet: whole, or its first three stages under the head of `compact`.

The fourth stage holds three quarters of the weights, and would see only 2 by 2 positions of a
small image.
"""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from demur.core.errors import OptionError
from demur_training.extras import require_extra
from demur_training.make.nets.compact import head
from demur_training.make.nets.noise import Noise
from demur_training.make.nets.parts import Normalise, noise_by_layer
from demur_training.make.nets.pretrained import under_dense_head
from demur_training.make.nets.winograd import WinogradConv

SOURCE = "timm/resnet18.a1_in1k"
ORIGIN = (
    f"`{SOURCE}` (Apache-2.0), which Ross Wightman, Hugo Touvron and Hervé Jégou trained on "
    "ImageNet"
)
LAYERS = ("features", "conv", "dense")
WIDTHS = (64, 128, 256, 512)
# Smaller images are seen as if enlarged twofold, since the stages shrink them sixteenfold.
SMALLEST_PLAIN_SIDE = 64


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


def _trunk(normalise: Normalise, side: int, widths: tuple[int, ...]) -> dict[str, nn.Module]:
    stem, stages = pretrained_layers(normalise.mean.numel(), widths, side < SMALLEST_PLAIN_SIDE)
    return {"normalise": normalise, "stem": stem, "stages": stages}


def resnet(
    normalise: Normalise, side: int, classes: int, noise: Noise, noise_from: str
) -> nn.Sequential:
    noise_of, trunk = noise_by_layer(LAYERS, noise, noise_from), _trunk(normalise, side, WIDTHS[:3])
    conv, pool, dense = head(WIDTHS[2], classes, noise_of["conv"], noise_of["dense"])
    features = noise_of["features"].on_units()
    return nn.Sequential(OrderedDict(**trunk, features=features, conv=conv, pool=pool, dense=dense))


def resnet18(
    normalise: Normalise, side: int, classes: int, noise: Noise, noise_from: str
) -> nn.Sequential:
    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    backbone = nn.Sequential(OrderedDict(**_trunk(normalise, side, WIDTHS), pool=pool))
    return under_dense_head(backbone, WIDTHS[-1], classes, noise, noise_from)
