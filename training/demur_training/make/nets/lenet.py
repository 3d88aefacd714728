"""The network of S. M. Murray's thesis (2018), with no activation after its convolutions."""

from collections import OrderedDict

from torch import Tensor, nn
from torch.overrides import has_torch_function

from demur_training.make.nets.noise import Noise
from demur_training.make.nets.parts import Normalise, noise_by_layer
from demur_training.make.nets.shortcuts import first_block, second_block

LAYERS = ("conv1", "conv2", "dense1", "dense2")
FILTERS = 192
HIDDEN = 1000


class LeNet(nn.Sequential):
    """Uses the cheaper layers of `shortcuts` where they apply. Export sees the plain layers."""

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
