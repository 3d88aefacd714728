"""What training needs to know of a task."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from demur.core.stats import Ranking
from demur_training.data import Dataset, Source
from demur_training.data.dataset import Rows
from demur_training.networks.batches import Batches
from demur_training.networks.recipes import Recipe, recipe_for

# For each batch, a few draws of shape (draws, images, ...), and the truths.
Draws = Iterable[tuple[Tensor, Tensor]]
# A miss of half the limit counts as 1/17 of an error, and one of twice the limit as 16/17.
SHARPNESS = 4


class Judged(NamedTuple):
    """What a task makes of the mean of the draws, for each validation image."""

    # The size of its error, where more than 1 is wrong.
    misses: Tensor
    # A cheap stand-in for the usual score.
    doubts: Tensor
    # The mean of a plain error, in the units of `Fitting.guessing`.
    error: float


class Validation(NamedTuple):
    # Lower is better. It chooses among epochs and among networks.
    loss: float
    # For people.
    words: str
    # Only to tell whether a mirror or turn makes the labels false.
    error: float = 0


@dataclass(frozen=True)
class Fitting(ABC):
    """Each task has a subclass. The defaults suit one label for each image."""

    # The pretrained networks that get a trial if the user names none.
    nets_for_large_images: ClassVar[tuple[str, ...]] = ("resnet18",)
    # A mirror or turn suits the data if a trial that never saw it keeps this much of its skill.
    skill_kept: ClassVar[float] = 0.85
    # AdamW's weight decay for a head on a frozen backbone, if not the usual one.
    frozen_decay: ClassVar[float | None] = None

    classes: tuple[str, ...]

    @property
    def outputs(self) -> int:
        """The width of the network's last layer."""
        return len(self.classes)

    def recipe(self, net: str, frozen: bool) -> Recipe:
        return recipe_for(net, frozen)

    def may_rename(self, source: Source, names: Sequence[str]) -> bool:
        """Whether `--classes` may give the data's classes these names."""
        return source.numbered and len(names) == len(source.classes)

    @abstractmethod
    def describe(self, dataset: Dataset, training: Rows) -> None:
        """Say what was found. Raise a `DataError` if nothing could be learnt from it."""

    def usual_limit(self, dataset: Dataset, training: Rows) -> float | None:
        """The error limit, where the options give none."""
        return None

    def truth_arrays(self, dataset: Dataset) -> Iterable[NDArray[Any]]:
        """The truths that `dataset.labels` does not hold. A resumed run must have the same."""
        return ()

    @abstractmethod
    def batches(self, dataset: Dataset, rows: Rows, side: int) -> Batches: ...

    def complete(self, network: nn.Sequential, training: Batches) -> None:
        """Add what has to follow the recipe's last layer, if anything."""
        return

    @abstractmethod
    def loss(self, outputs: Tensor, truths: Tensor) -> Tensor: ...

    def frozen_loss(self, outputs: Tensor, truths: Tensor) -> Tensor:
        """For a head on a frozen backbone, which soon learns its few fixed vectors by heart."""
        return self.loss(outputs, truths)

    @abstractmethod
    def judge(self, draws: Draws, error_limit: float | None) -> Judged: ...

    def validate(self, draws: Draws, error_limit: float | None = None) -> Validation:
        """The accepted errors over every share referred: the root of twice the AUGRC.

        That is the share of wrong answers if they are the most doubtful ones, and more if not. A
        near miss counts in part, which steadies a small set and ranks networks that make no error.
        """
        judged = self.judge(draws, error_limit)
        misses, doubts = (each.double().cpu().numpy() for each in (judged.misses, judged.doubts))
        area = Ranking(doubts, 1 - 1 / (1 + misses**SHARPNESS)).curve().augrc()
        loss = math.sqrt(2 * area)
        return Validation(loss, f"{(misses > 1).mean():.1%} wrong, risk {loss:.4f}", judged.error)

    @abstractmethod
    def guessing(self, validation: Batches) -> float:
        """The plain error of a network that does not look at the images."""

    def temper(self, network: nn.Sequential, draws: Draws) -> None:
        """Make a trained network as sure as it deserves to be, if its recipe asks for that."""
        return


def joined(draws: Draws) -> tuple[Tensor, Tensor]:
    """The draws and truths of all batches, on the CPU."""
    outputs, truths = zip(*draws, strict=True)
    return torch.cat(outputs, 1).double().cpu(), torch.cat(truths).cpu()


def last_layer(network: nn.Module) -> nn.Linear:
    *_, last = (layer for layer in network.modules() if isinstance(layer, nn.Linear))
    return last
