"""A network that scores each finding at every position, and answers by its strongest positions.

A mean over the whole image would drown a small finding. The positions are picked before the noise,
so a draw costs only one product for each finding.
"""

from collections import OrderedDict

from torch import Tensor, nn

from demur_training.networks import resnet
from demur_training.networks.layers import FAMILIES, Noise, Normalise, UnitNoise, noise_by_layer

LAYERS = ("features", "hidden", "output")
WIDTH = 128
POSITIONS = 4


class OwnFeatures(nn.Linear):
    """From (N, K, D) features to (N, K) logits: each finding weighs only its own row."""

    def forward(self, features: Tensor) -> Tensor:
        return (features * self.weight).sum(2) + self.bias


class StrongestPositions(nn.Module):
    """From (N, D, H, W) maps to each finding's mean features where `output` scores it highest."""

    def __init__(self, output: OwnFeatures) -> None:
        super().__init__()
        # In a tuple, so that the weights belong to the last layer alone.
        self._output = (output,)

    def forward(self, maps: Tensor) -> Tensor:
        features, weights = maps.flatten(2).mT, self._output[0].weight
        scores = weights.detach() @ features.detach().mT
        places = scores.topk(min(POSITIONS, scores.shape[2])).indices
        chosen = features.gather(1, places.flatten(1)[..., None].expand(-1, -1, WIDTH))
        return chosen.view(*places.shape, WIDTH).mean(2)


def on_resnet(
    stages: int, normalise: Normalise, side: int, classes: int, noise: Noise, noise_from: str
) -> nn.Sequential:
    """A network on the first `stages` of the pretrained ResNet-18."""
    noise_of, widths = noise_by_layer(LAYERS, noise, noise_from), resnet.WIDTHS[:stages]
    output = OwnFeatures(WIDTH, classes)
    # Each weight meets one unit, so noise on the weights is noise on those units.
    noises = [UnitNoise(kind, noise.rate) for kind in FAMILIES[noise.family] if kind]
    return nn.Sequential(
        OrderedDict(
            backbone=nn.Sequential(OrderedDict(resnet.trunk(normalise, side, widths))),
            features=noise_of["features"].on_channels(),
            hidden=nn.Sequential(
                nn.Conv2d(widths[-1], WIDTH, 3, padding=1, bias=False),
                nn.BatchNorm2d(WIDTH),
                nn.ReLU(inplace=True),
            ),
            strongest=StrongestPositions(output),
            output=nn.Sequential(*noises, output),
        )
    )
