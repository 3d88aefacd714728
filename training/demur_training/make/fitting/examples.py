"""Images with one label each, as batches of tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from demur.images import Pixels
from demur_training.data.dataset import Rows
from demur_training.make.fitting.augment import augment

# Inputs, and what the network should make of them.
Batch = tuple[Tensor, Tensor]
# Takes and gives an array of shape (N, H, W, ...).
Change = Callable[[Pixels], Pixels]


def as_inputs(values: NDArray[Any], device: torch.device) -> Tensor:
    """(N, H, W, C) bytes become (N, C, H, W) in [0, 1]. Features stay as they are."""
    inputs = torch.from_numpy(np.asarray(values)).to(device)
    return inputs.permute(0, 3, 1, 2).float().div_(255) if inputs.ndim == 4 else inputs


@dataclass(frozen=True)
class Examples:
    """Rows of an array that may live on disk: (N, H, W, C) bytes, or (N, D) cached features."""

    inputs: Any
    labels: Any
    rows: Rows

    @property
    def visits(self) -> Rows:
        """The rows of one epoch."""
        return self.rows

    @property
    def inputs_an_image(self) -> float:
        """How many of the inputs that `take` gives it takes to cover an image."""
        return 1

    def changed(self, change: Change) -> "Examples":
        rows = self.rows
        return Examples(change(self.inputs[rows]), self.labels[rows], np.arange(len(rows)))

    def take(self, rows: Rows, device: torch.device) -> Batch:
        labels = torch.from_numpy(self.labels[rows])
        labels = labels.float() if labels.is_floating_point() else labels
        return as_inputs(self.inputs[rows], device), labels.to(device)

    def take_changed(self, rows: Rows, changes: Sequence[str], device: torch.device) -> Batch:
        """A batch to train on."""
        inputs, labels = self.take(rows, device)
        return augment(inputs, changes), labels

    def batches(self, size: int, device: torch.device) -> Iterator[Batch]:
        """All the rows, unchanged."""
        for start in range(0, len(self.rows), size):
            yield self.take(self.rows[start : start + size], device)

    def pixels(self, rows: Rows) -> Pixels:
        """(N, H, W, C) inputs that are the same in every run."""
        return np.asarray(self.inputs[rows])
