"""What training needs to know of a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray
from torch import Tensor, nn

from demur_training.data import Dataset, Source
from demur_training.data.dataset import Rows
from demur_training.networks.batches import Batches
from demur_training.networks.recipes import Recipe, recipe_for

# For each batch, a few draws of shape (draws, images, ...), and the truths.
Draws = Iterable[tuple[Tensor, Tensor]]


class Validation(NamedTuple):
    # Lower is better. It chooses among epochs and among networks.
    loss: float
    # For people, such as "RMSE 0.25".
    words: str


@dataclass(frozen=True)
class Fitting(ABC):
    """Each task has a subclass. The defaults suit one label for each image."""

    # The pretrained networks that get a trial if the user names none.
    nets_for_large_images: ClassVar[tuple[str, ...]] = ("resnet18",)
    # A mirror or turn suits the data if a trial that never saw it keeps this much of its skill.
    skill_kept: ClassVar[float] = 0.85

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

    @abstractmethod
    def validate(self, draws: Draws) -> Validation: ...

    @abstractmethod
    def guessing(self, validation: Batches) -> float:
        """The validation loss of a network that does not look at the images."""

    def temper(self, network: nn.Sequential, draws: Draws) -> None:
        """Make a trained network as sure as it deserves to be, if its recipe asks for that."""
        return


def last_layer(network: nn.Module) -> nn.Linear:
    *_, last = (layer for layer in network.modules() if isinstance(layer, nn.Linear))
    return last
