"""The networks that train from scratch: `compact`, which is the default, and `small`."""

from collections import OrderedDict

from torch import nn

from demur_training.networks.layers import Noise, Normalise, noise_by_layer

LAYERS = (*(f"conv{number}" for number in range(1, 9)), "dense")
STEM_WIDTH = 32
BLOCK_WIDTHS = (64, 128, 192)
HEAD_WIDTH = 256
# Larger images are strided down to this side first, so that cost grows slowly with `--size`.
LARGEST_BLOCK_INPUT = 56
SMALLEST_MAP = 4
SMALL_LAYERS = ("conv1", "conv2", "dense1", "dense2")
SMALL_WIDTHS = (32, 64)
SMALL_HIDDEN = 256


def _stage(conv: nn.Conv2d, noise: Noise, *, pool: bool = False) -> nn.Sequential:
    return nn.Sequential(
        noise.on_weights(conv),
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
        nn.BatchNorm2d(conv.out_channels, momentum=0.2),
        nn.ReLU(inplace=True),
        noise.on_units(),
    )


def _conv(inputs: int, outputs: int, *, stride: int = 1, padding: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding, bias=False)
    if inputs >= STEM_WIDTH:
        # Starting near the identity lets a short schedule train a deep stack.
        nn.init.dirac_(conv.weight.data[:inputs])
    return conv


def head(width: int, classes: int, conv_noise: Noise, dense_noise: Noise) -> tuple[nn.Module, ...]:
    """A convolution, a mean over its positions, and the output layer."""
    return (
        # Unpadded, this one covers a quarter of the positions, and it is what runs T times.
        _stage(_conv(width, HEAD_WIDTH, padding=0), conv_noise),
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        dense_noise.on_weights(nn.Linear(HEAD_WIDTH, classes)),
    )


def compact(
    normalise: Normalise, side: int, classes: int, noise: Noise, noise_from: str
) -> nn.Sequential:
    """Eight convolutions, with a head that is cheap to sample."""
    noise_of = noise_by_layer(LAYERS, noise, noise_from)
    stem: list[nn.Module] = []
    width = normalise.mean.numel()
    while not stem or side > LARGEST_BLOCK_INPUT:
        stride = 2 if side > LARGEST_BLOCK_INPUT else 1
        stem.append(_stage(_conv(width, STEM_WIDTH, stride=stride), noise_of["conv1"]))
        width, side = STEM_WIDTH, -(-side // stride)

    stages: dict[str, nn.Module] = {"normalise": normalise, "conv1": nn.Sequential(*stem)}
    for block, wider in enumerate(BLOCK_WIDTHS, start=1):
        first, second = f"conv{2 * block}", f"conv{2 * block + 1}"
        pool = side > SMALLEST_MAP
        stages[first] = _stage(_conv(width, wider), noise_of[first], pool=pool)
        stages[second] = _stage(_conv(wider, wider), noise_of[second])
        width, side = wider, -(-side // 2) if pool else side

    conv8, average, dense = head(width, classes, noise_of["conv8"], noise_of["dense"])
    return nn.Sequential(OrderedDict(**stages, conv8=conv8, pool=average, dense=dense))


def small(
    normalise: Normalise, side: int, classes: int, noise: Noise, noise_from: str
) -> nn.Sequential:
    """Two convolutions and a dense layer: quick enough to train once with each kind of noise."""
    noise_of = noise_by_layer(SMALL_LAYERS, noise, noise_from)
    stages: dict[str, nn.Module] = {"normalise": normalise}
    width = normalise.mean.numel()
    for name, wider in zip(SMALL_LAYERS, SMALL_WIDTHS, strict=False):
        convolution = noise_of[name].on_weights(nn.Conv2d(width, wider, 5))
        stages[name] = nn.Sequential(
            convolution, nn.MaxPool2d(2), nn.ReLU(), noise_of[name].on_units()
        )
        width, side = wider, (side - 4) // 2
    stages["flatten"] = nn.Flatten()
    hidden = noise_of["dense1"].on_weights(nn.Linear(width * side**2, SMALL_HIDDEN))
    stages["dense1"] = nn.Sequential(hidden, nn.ReLU(), noise_of["dense1"].on_units())
    stages["dense2"] = noise_of["dense2"].on_weights(nn.Linear(SMALL_HIDDEN, classes))
    return nn.Sequential(OrderedDict(stages))
