"""What training needs to know of a task."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from demur_training.data import Dataset
from demur_training.data.dataset import Rows
from demur_training.networks.batches import Examples
from demur_training.networks.recipes import Recipe

# For each batch, a few draws of shape (draws, images, ...), and the truths.
Draws = Iterable[tuple[Tensor, Tensor]]


class Validation(NamedTuple):
    # Lower is better. It chooses among epochs and among networks.
    loss: float
    # For people, such as "RMSE 0.25".
    words: str


class TrainingTask(Protocol):
    """It is made from the names of the classes."""

    # T, unless --samples gives it.
    samples: int
    # The field of `TrainOptions` that says when an answer is wrong, if any does.
    limit_option: str | None

    @property
    def outputs(self) -> int:
        """The width of the network's last layer."""

    def recipe(self, net: str, frozen: bool) -> Recipe: ...

    def describe(self, dataset: Dataset, training: Rows) -> None:
        """Say what was found. Raise a `DataError` if nothing could be learnt from it."""

    def usual_limit(self, dataset: Dataset, training: Rows) -> float | None:
        """The error limit, where the options give none."""

    def examples(self, dataset: Dataset, rows: Rows, side: int) -> Examples: ...

    def complete(self, network: nn.Sequential, training: Examples) -> None:
        """Add what has to follow the recipe's last layer."""

    def loss(self, outputs: Tensor, truths: Tensor) -> Tensor: ...

    def validate(self, draws: Draws) -> Validation: ...

    def guessing(self, validation: Examples) -> float:
        """The validation loss of a network that does not look at the images."""

    def temper(self, network: nn.Sequential, draws: Draws) -> None:
        """Make a trained network as sure as it deserves to be on validation images."""
