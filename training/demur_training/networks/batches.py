"""Images as batches of tensors, and the random changes to them that leave their labels true."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from demur.core.errors import OptionError
from demur.images import Pixels
from demur_training.data.dataset import Rows

# Inputs, and what the network should make of them.
Batch = tuple[Tensor, Tensor]
# Takes and gives an array of shape (N, H, W, ...).
Change = Callable[[Pixels], Pixels]
LARGEST_SHIFT = 0.1
LARGEST_ZOOM = 1.5
LARGEST_GAIN = 1.3
LARGEST_TINT = 1.05
ERASED_SHARE = 0.5
ERASED_SIDE = 0.375
NOISY_SHARE = 0.2
LARGEST_NOISE_SD = 0.15
# These move pixels, so a mask has to move with them.
MOVING = ("flip", "upend", "turn", "shift", "zoom")


def as_inputs(values: NDArray[Any], device: torch.device) -> Tensor:
    """(N, H, W, C) bytes become (N, C, H, W) in [0, 1]. Features stay as they are."""
    inputs = torch.from_numpy(np.asarray(values)).to(device)
    return inputs.permute(0, 3, 1, 2).float().div_(255) if inputs.ndim == 4 else inputs


@dataclass(frozen=True)
class Batches:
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

    def changed(self, change: Change) -> "Batches":
        rows = self.rows
        return Batches(change(self.inputs[rows]), self.labels[rows], np.arange(len(rows)))

    def take(self, rows: Rows, device: torch.device) -> Batch:
        labels = torch.from_numpy(self.labels[rows])
        labels = labels.float() if labels.is_floating_point() else labels
        return as_inputs(self.inputs[rows], device), labels.to(device)

    def take_changed(self, rows: Rows, changes: Sequence[str], device: torch.device) -> Batch:
        """A batch to train on."""
        inputs, labels = self.take(rows, device)
        return augment(inputs, changes), labels

    def in_order(self, size: int, device: torch.device) -> Iterator[Batch]:
        """All the rows, unchanged."""
        for start in range(0, len(self.rows), size):
            yield self.take(self.rows[start : start + size], device)

    def pixels(self, rows: Rows) -> Pixels:
        """(N, H, W, C) inputs that are the same in every run."""
        return np.asarray(self.inputs[rows])


def _chosen(images: Tensor, share: float) -> Tensor:
    return torch.rand(len(images), 1, 1, 1, device=images.device) < share


def _flip(images: Tensor) -> Tensor:
    return torch.where(_chosen(images, 0.5), images.flip(3), images)


def _upend(images: Tensor) -> Tensor:
    return torch.where(_chosen(images, 0.5), images.flip(2), images)


def _turn(images: Tensor) -> Tensor:
    """Quarter turns, for images that have no up, such as micrographs."""
    images = torch.where(_chosen(images, 0.5), images.rot90(1, (2, 3)), images)
    return torch.where(_chosen(images, 0.5), images.flip(2, 3), images)


def _shift(images: Tensor) -> Tensor:
    count, _, height, width = images.shape
    reach = max(1, round(LARGEST_SHIFT * min(height, width)))
    padded = functional.pad(images, (reach,) * 4, mode="reflect")
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * reach + 1, (2, count), device=images.device)
    return windows[torch.arange(count, device=images.device), :, top, left]


def _zoom(images: Tensor) -> Tensor:
    scales = LARGEST_ZOOM ** (2 * torch.rand(len(images), 1, 1, device=images.device) - 1)
    matrices = scales * torch.eye(2, 3, device=images.device)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _light(images: Tensor) -> Tensor:
    """Change the brightness and the contrast, and less so the colour."""

    def factor(channels: int, largest: float) -> Tensor:
        return largest ** (2 * torch.rand(len(images), channels, 1, 1, device=images.device) - 1)

    mean = images.mean((1, 2, 3), keepdim=True)
    gain = factor(1, LARGEST_GAIN) * factor(images.shape[1], LARGEST_TINT)
    return torch.lerp(mean, images, factor(1, LARGEST_GAIN)).mul_(gain).clamp_(0, 1)


def _erase(images: Tensor) -> Tensor:
    """Cover a random patch with the image's mean colour."""
    count, _, height, width = images.shape

    def band(length: int) -> Tensor:
        centres = torch.rand(count, 1, 1, 1, device=images.device) * length
        positions = torch.arange(length, device=images.device) + 0.5
        return (positions - centres).abs() < ERASED_SIDE * length / 2

    covered = _chosen(images, ERASED_SHARE) & band(height).mT & band(width)
    return torch.where(covered, images.mean((2, 3), keepdim=True), images)


def _noise(images: Tensor) -> Tensor:
    # Drawing noise costs as much as a convolution, so only the chosen images get any.
    chosen = _chosen(images, NOISY_SHARE).flatten().nonzero()[:, 0]
    noise = torch.randn(len(chosen), *images.shape[1:], device=images.device)
    noise *= torch.rand(len(chosen), 1, 1, 1, device=images.device) * LARGEST_NOISE_SD
    return images.index_add(0, chosen, noise).clamp_(0, 1)


AUGMENTATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "flip": _flip,
    "upend": _upend,
    "turn": _turn,
    "shift": _shift,
    "zoom": _zoom,
    "light": _light,
    "erase": _erase,
    "noise": _noise,
}


def parse_augmentations(text: str) -> tuple[str, ...]:
    """Read `--augment`: names separated by commas, or `none`."""
    names = {name.strip().lower() for name in text.split(",")} - {"", "none"}
    unknown = names - AUGMENTATIONS.keys()
    if unknown:
        raise OptionError(
            f"Unknown augmentation '{min(unknown)}'; choose from {', '.join(AUGMENTATIONS)}, none."
        )
    return tuple(name for name in AUGMENTATIONS if name in names)


def augment(images: Tensor, names: Sequence[str]) -> Tensor:
    """Apply each named change to a batch of shape (N, C, H, W) in [0, 1]."""
    for name in names:
        images = AUGMENTATIONS[name](images)
    return images
