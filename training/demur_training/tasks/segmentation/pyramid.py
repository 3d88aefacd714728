"""Segmentation networks: an encoder, a light decoder, and two noisy layers at each position.

The decoder stops at a quarter of the image's side, and each position there answers for the 2 by 2
positions of the half-size map. That keeps what runs T times small.
"""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from demur_training.networks import resnet
from demur_training.networks.layers import Noise, Normalise, Pointwise, noise_by_layer

LAYERS = ("features", "hidden", "output")
# Of the decoder, at a quarter, an eighth and a sixteenth of the side.
DECODER_WIDTHS = (64, 96, 128)
HEAD_WIDTH = 48
SCRATCH_WIDTHS = (32, 64, 128)
# The image's side over that of the logits.
STRIDE = 2


def _stage(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Pyramid(nn.Module):
    """Joins the encoder's maps from coarse to fine. Sides must be multiples of 32."""

    def __init__(
        self, channels: int, stem: nn.Module, stages: nn.Sequential, widths: Sequence[int]
    ) -> None:
        super().__init__()
        self.stem, self.stages = stem, stages
        joined = DECODER_WIDTHS[: len(widths) - 1]
        coarser = [*joined[1:], widths[-1]]
        self.from_coarser = nn.ModuleList(map(_stage, coarser, joined, [1] * len(joined)))
        self.from_encoder = nn.ModuleList(map(_stage, widths, joined, [1] * len(joined)))
        self.blend = nn.ModuleList(map(_stage, joined, joined))
        # The stem's pooling loses where an edge lies among its 4 by 4 pixels.
        self.from_pixels = _stage(channels, joined[0], kernel=8, stride=4)

    def forward(self, pixels: Tensor) -> Tensor:
        maps = [self.stem(pixels)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        joined: Tensor = maps.pop()
        for level in reversed(range(len(self.blend))):
            coarser = self.from_coarser[level](joined)
            joined = functional.interpolate(coarser, scale_factor=2, mode="bilinear")
            joined = joined + self.from_encoder[level](maps.pop())
            joined = self.blend[level](joined if level else joined + self.from_pixels(pixels))
        return joined


def under_head(
    normalise: Normalise, pyramid: nn.Module, classes: int, noise: Noise, noise_from: str
) -> nn.Sequential:
    noise_of = noise_by_layer(LAYERS, noise, noise_from)
    hidden = noise_of["hidden"].on_weights(Pointwise(DECODER_WIDTHS[0], HEAD_WIDTH))
    output = noise_of["output"].on_weights(Pointwise(HEAD_WIDTH, classes * (4 // STRIDE) ** 2))
    return nn.Sequential(
        OrderedDict(
            normalise=normalise,
            backbone=pyramid,
            features=noise_of["features"].on_channels(),
            hidden=nn.Sequential(hidden, nn.ReLU()),
            output=nn.Sequential(noise_of["hidden"].on_channels(), output),
            spread=nn.PixelShuffle(4 // STRIDE),
        )
    )


def on_resnet(
    stages: int, normalise: Normalise, side: int, classes: int, noise: Noise, noise_from: str
) -> nn.Sequential:
    """A network whose encoder is the first `stages` of the pretrained ResNet-18."""
    channels, widths = normalise.mean.numel(), resnet.WIDTHS[:stages]
    pyramid = Pyramid(channels, *resnet.pretrained_layers(channels, widths), widths)
    return under_head(normalise, pyramid, classes, noise, noise_from)


def from_scratch(
    normalise: Normalise, side: int, classes: int, noise: Noise, noise_from: str
) -> nn.Sequential:
    channels, (first, *_) = normalise.mean.numel(), SCRATCH_WIDTHS
    stem = nn.Sequential(
        _stage(channels, first // 2, stride=2), _stage(first // 2, first, stride=2)
    )
    stages = nn.Sequential(*map(resnet.Block, (first, *SCRATCH_WIDTHS), SCRATCH_WIDTHS))
    pyramid = Pyramid(channels, stem, stages, SCRATCH_WIDTHS)
    return under_head(normalise, pyramid, classes, noise, noise_from)
