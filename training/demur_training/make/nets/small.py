"""Two convolutions and a dense layer: quick enough to train once with each kind of noise."""

from collections import OrderedDict

from torch import nn

from demur_training.make.nets.noise import Noise
from demur_training.make.nets.parts import Normalise, noise_by_layer

LAYERS = ("conv1", "conv2", "dense1", "dense2")
WIDTHS = (32, 64)
HIDDEN = 256


def small(
    normalise: Normalise, side: int, classes: int, noise: Noise, noise_from: str
) -> nn.Sequential:
    noise_of = noise_by_layer(LAYERS, noise, noise_from)
    stages: dict[str, nn.Module] = {"normalise": normalise}
    width = normalise.mean.numel()
    for name, wider in zip(LAYERS, WIDTHS, strict=False):
        convolution = noise_of[name].on_weights(nn.Conv2d(width, wider, 5))
        stages[name] = nn.Sequential(
            convolution, nn.MaxPool2d(2), nn.ReLU(), noise_of[name].on_units()
        )
        width, side = wider, (side - 4) // 2
    stages["flatten"] = nn.Flatten()
    hidden = noise_of["dense1"].on_weights(nn.Linear(width * side**2, HIDDEN))
    stages["dense1"] = nn.Sequential(hidden, nn.ReLU(), noise_of["dense1"].on_units())
    stages["dense2"] = noise_of["dense2"].on_weights(nn.Linear(HIDDEN, classes))
    return nn.Sequential(OrderedDict(stages))
