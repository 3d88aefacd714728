"""A network and the way that it is trained: the options, with that network's own defaults."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from demur.core.errors import OptionError
from demur_training.data.survey import LARGEST_DEFAULT_SIDE
from demur_training.make.training.by_task import TASKS
from demur_training.make.training.epochs import Schedule
from demur_training.make.training.images import Material
from demur_training.make.training.optimisers import OPTIMISERS
from demur_training.make.training.options import TrainOptions
from demur_training.networks.batches import Examples, parse_augmentations
from demur_training.networks.layers import Noise, Normalise
from demur_training.networks.recipes import BACKBONE_PREFIXES, Recipe
from demur_training.tasks.fitting import TrainingTask

PIXELS_FOR_STATISTICS = 2_048_000
# Weights that are already trained take smaller steps, so as not to wipe out what they know.
CONTINUED_RATE = 0.3
IMAGENET_SIDE = 224


@dataclass(frozen=True)
class Setup:
    options: TrainOptions
    net: str
    recipe: Recipe
    noise: Noise
    noise_from: str
    optimiser: str
    augmentations: tuple[str, ...]

    @classmethod
    def of(cls, options: TrainOptions) -> "Setup":
        """Refuse options that do not go with the network."""
        net = options.net or "compact"
        recipe = TASKS[options.task](()).recipe(net, options.freeze)
        rate = recipe.rate if options.rate is None else options.rate
        noise = Noise(options.noise or "bernoulli-dropout", rate)
        noise_from = options.noise_from or recipe.noise_from
        if noise_from not in recipe.layers[:-1]:
            raise OptionError(
                f"--noise-from '{noise_from}' is not a hidden layer of this network; "
                f"choose from {', '.join(recipe.layers[:-1])}."
            )
        optimiser = options.optimiser or recipe.optimiser
        if optimiser == "muon" and net.startswith(BACKBONE_PREFIXES):
            raise OptionError(
                "muon would wipe out pretrained weights; use --optimiser adamw or sgd."
            )
        augmentations = parse_augmentations(options.augment or recipe.augment)
        if options.freeze and augmentations:
            raise OptionError("--freeze caches each image's features once, so use --augment none.")
        if options.freeze and options.members > 1:
            raise OptionError("With --freeze, every member would run one backbone; try --views.")
        return cls(options, net, recipe, noise, noise_from, optimiser, augmentations)

    @property
    def label(self) -> str:
        start = "from scratch" if self.recipe.origin is None else "fine-tuned"
        return f"{self.net}, {'frozen' if self.options.freeze else start}"

    def having(self, **options: object) -> "Setup":
        return Setup.of(replace(self.options, **options))  # type: ignore[arg-type]

    def sides(self, material: Material) -> list[int]:
        """The sizes worth training at, smallest first. None is larger than the files."""
        side = max(material.side, min(material.preprocessing.width, LARGEST_DEFAULT_SIDE))
        side += -side % self.recipe.side_step
        fixed = self.options.size or self.recipe.size
        sides = [fixed] if fixed else sorted({min(size, side) for size in self.recipe.sizes})
        if sides[0] < (least := self.recipe.smallest_size):
            raise OptionError(f"{self.net} needs --size {least} or more, not {sides[0]}.")
        if sides[0] % (step := self.recipe.side_step):
            raise OptionError(f"--size must be a multiple of {step} here, not {sides[0]}.")
        return sides

    def side(self, material: Material) -> int:
        """The size when no time budget chooses one."""
        sides = self.sides(material)
        return (
            sides[0]
            if self.recipe.origin is None
            else min(sides, key=lambda s: abs(s - IMAGENET_SIDE))
        )

    def batch_size(self, images: int) -> int:
        return self.options.batch_size or int(np.clip(images // 100, *self.recipe.batch_sizes))

    def usual_epochs(self, images: int) -> int:
        """How long it trains when time is no object."""
        usual = self.recipe.epochs(images, self.batch_size(images))
        return self.options.epochs or (math.ceil(usual / 2) if self.options.earlier_run else usual)

    def schedule(self, images: int, task: TrainingTask) -> Schedule:
        gentle = self.options.earlier_run or (self.recipe.origin and self.optimiser == "muon")
        return Schedule(
            self.usual_epochs(images),
            self.batch_size(images),
            self.augmentations,
            self.options.seed,
            OPTIMISERS[self.optimiser],
            task,
            CONTINUED_RATE if gentle else 1,
            self.recipe.tempered,
        )

    def build(self, training: Examples, task: TrainingTask) -> nn.Sequential:
        _, side, _, channels = training.pixels(training.rows[:1]).shape
        spacing = max(1, len(training.rows) * side**2 // PIXELS_FOR_STATISTICS)
        sample = training.pixels(training.rows[::spacing]).reshape(-1, channels) / 255
        normalise = Normalise(sample.mean(axis=0).tolist(), (sample.std(axis=0) + 1e-3).tolist())
        torch.manual_seed(self.options.seed)
        network = self.recipe.build(normalise, side, task.outputs, self.noise, self.noise_from)
        task.complete(network, training)
        return network
