"""The networks that `demur train` knows, each with the recipe that suits it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from demur.core.errors import OptionError
from demur_training.networks import compact, lenet, pretrained, resnet
from demur_training.networks.layers import Noise, Normalise

BACKBONE_PREFIXES = ("hf:", "timm:")


@dataclass(frozen=True)
class Recipe:
    # (normalisation, side, classes, noise, first noisy layer) -> network
    build: Callable[[Normalise, int, int, Noise, str], nn.Sequential]
    layers: tuple[str, ...]
    optimiser: str
    rate: float
    noise_from: str
    augment: str
    # (training images, batch size) -> epochs
    epochs: Callable[[int, int], int]
    # The smallest and the largest batch. Small sets get smaller batches.
    batch_sizes: tuple[int, int]
    noise: str = "bernoulli-dropout"
    # The one size that it was made for.
    size: int | None = None
    # Or the sizes from which a time budget chooses.
    sizes: tuple[int, ...] = (64,)
    smallest_size: int = 1
    # Its size has to be a multiple of this.
    side_step: int = 1
    # Round the trained weights to float16, which halves the bundle.
    half_weights: bool = False
    # The pretrained weights that it starts from, for the model card.
    origin: str | None = None
    # Fit a temperature on the validation images.
    tempered: bool = False


def _compact_epochs(images: int, batch_size: int) -> int:
    """Steps grow with the root of the data, and come to 24 epochs on CIFAR-10."""
    steps = max(1_000, 19.3 * math.sqrt(images))
    return min(max(round(steps * batch_size / images), 10), 100)


RECIPES = {
    "compact": Recipe(
        compact.compact,
        compact.LAYERS,
        "muon",
        rate=0.2,
        noise_from="conv7",
        augment="flip,shift,noise",
        epochs=_compact_epochs,
        batch_sizes=(32, 256),
        sizes=(64, 112),
    ),
    "resnet": Recipe(
        resnet.resnet,
        resnet.LAYERS,
        "muon",
        rate=0.2,
        noise_from="features",
        augment="flip,shift,erase,noise",
        epochs=_compact_epochs,
        batch_sizes=(64, 256),
        smallest_size=17,
        half_weights=True,
        origin=f"the first three stages of {resnet.ORIGIN}",
        tempered=True,
    ),
    "resnet18": Recipe(
        resnet.resnet18,
        pretrained.LAYERS,
        "muon",
        rate=0.3,
        noise_from="features",
        augment="flip,shift",
        epochs=lambda images, batch_size: min(max(round(1_600 * batch_size / images), 6), 40),
        batch_sizes=(32, 64),
        sizes=(64, 96, 128, 160, 192, 224, 256, 320),
        smallest_size=17,
        half_weights=True,
        origin=resnet.ORIGIN,
        tempered=True,
    ),
    "lenet-all-mc": Recipe(
        lenet.lenet,
        lenet.LAYERS,
        "muon",
        rate=0.5,
        noise_from="conv1",
        augment="flip,shift",
        epochs=lambda *_: 30,
        batch_sizes=(128, 128),
        smallest_size=16,
        half_weights=True,
    ),
    "small": Recipe(
        compact.small,
        compact.SMALL_LAYERS,
        "adamw",
        rate=0.1,
        noise_from="conv1",
        augment="flip,shift",
        epochs=lambda images, batch_size: min(max(round(4_000 * batch_size / images), 5), 100),
        batch_sizes=(32, 128),
        smallest_size=16,
    ),
}


def without_path(net: str) -> str:
    """The network's name for a model card.

    A model card is shared, so it names a backbone's folder and not the path to it.
    """
    prefix, slash, path = net.partition(":/")
    return f"{prefix}:{Path(path).name}" if slash else net


def recipe_for(net: str, frozen: bool = False) -> Recipe:
    if net.startswith(BACKBONE_PREFIXES):
        return Recipe(
            lambda _, *shape_and_noise: pretrained.pretrained(net, *shape_and_noise),
            pretrained.LAYERS,
            "adamw",
            rate=0.3,
            noise_from="features",
            augment="none" if frozen else "flip,shift",
            epochs=lambda *_: 30 if frozen else 6,
            batch_sizes=(32, 128 if frozen else 32),
            size=224,
            origin=f"`{without_path(net)}`",
            tempered=True,
        )
    if net not in RECIPES:
        raise OptionError(
            f"Unknown network '{net}'; choose from {', '.join(RECIPES)}, hf:NAME, timm:NAME."
        )
    if frozen:
        raise OptionError("--freeze needs a pretrained backbone: --net hf:NAME or timm:NAME.")
    return RECIPES[net]
