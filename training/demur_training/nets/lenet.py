"""The network of Murray's thesis, with no activation after its convolutions."""

from collections import OrderedDict

from torch import nn

from demur.errors import OptionError
from demur_training.nets.parts import Normalise, noise_by_layer
from demur_training.noise import Noise

LAYERS = ("conv1", "conv2", "dense1", "dense2")
FILTERS = 192
HIDDEN = 1000
SMALLEST_SIDE = 16


def lenet(
    normalise: Normalise, side: int, classes: int, noise: Noise, noise_from: str
) -> nn.Sequential:
    if side < SMALLEST_SIDE:
        raise OptionError(f"lenet-all-mc needs --size {SMALLEST_SIDE} or more, not {side}.")
    noise_of = noise_by_layer(LAYERS, noise, noise_from)
    last_side = ((side - 4) // 2 - 4) // 2

    def weighted(name: str, layer: nn.Conv2d | nn.Linear) -> nn.Module:
        # Keras's defaults, which the thesis used.
        nn.init.xavier_uniform_(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
        return noise_of[name].on_weights(layer)

    def convolution(name: str, inputs: int) -> nn.Sequential:
        layer = weighted(name, nn.Conv2d(inputs, FILTERS, 5))
        return nn.Sequential(layer, noise_of[name].on_units(), nn.MaxPool2d(2))

    return nn.Sequential(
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
