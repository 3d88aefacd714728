"""Training a network to give each pixel a class."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

from demur.core.errors import DataError, OptionError
from demur.images import IGNORED, TILE_STEP, Pixels
from demur.tasks.segmentation.dice import MaskSums, confusion, counted_classes, dice
from demur_training.data import Dataset, Source
from demur_training.data.dataset import Rows
from demur_training.networks import resnet
from demur_training.networks.batches import (
    LARGEST_ZOOM,
    MOVING,
    Batch,
    Batches,
    Change,
    as_inputs,
    augment,
)
from demur_training.networks.recipes import Recipe
from demur_training.progress import say, warn
from demur_training.tasks.fitting import Draws, Fitting, Judged
from demur_training.tasks.segmentation import pyramid
from demur_training.tasks.segmentation.importing import USUAL_MIN_DICE

USUAL_STEPS = 2_000
# Validation sees the centre of a larger image.
LARGEST_JUDGED = 512
# Of each image, whatever its size: the promise is about images, not pixels.
CROPS_AN_EPOCH = 3
# So that networks can be compared under --min-dice 1 too.
LEAST_SLACK = 1e-3


def _epochs(images: int, batch_size: int) -> int:
    return min(max(round(USUAL_STEPS * batch_size / (CROPS_AN_EPOCH * images)), 4), 200)


_FROM_SCRATCH = Recipe(
    pyramid.from_scratch,
    pyramid.LAYERS,
    "muon",
    rate=0.1,
    noise_from="hidden",
    augment="flip,zoom,light",
    epochs=_epochs,
    batch_sizes=(12, 16),
    sizes=(96, 128, 160, 192, 224),
    smallest_size=TILE_STEP,
    side_step=TILE_STEP,
)
RECIPES = {
    "compact": _FROM_SCRATCH,
    "resnet": replace(
        _FROM_SCRATCH,
        build=partial(pyramid.on_resnet, 3),
        half_weights=True,
        origin=f"the first three stages of {resnet.ORIGIN}",
    ),
    "resnet18": replace(
        _FROM_SCRATCH, build=partial(pyramid.on_resnet, 4), half_weights=True, origin=resnet.ORIGIN
    ),
}


class MaskFitting(Fitting):
    def recipe(self, net: str, frozen: bool) -> Recipe:
        if net not in RECIPES:
            raise OptionError(f"Segmentation takes --net {', '.join(RECIPES)}, not '{net}'.")
        if frozen:
            raise OptionError("Segmentation trains its encoder too, so it takes no --freeze.")
        return RECIPES[net]

    def describe(self, dataset: Dataset, training: Rows) -> None:
        counts = np.zeros(IGNORED + 1, np.int64)
        for row in training.tolist():
            counts += np.bincount(dataset.mask(row).ravel(), minlength=len(counts))
        pixels = dict(zip(self.classes, counts.tolist(), strict=False))
        if np.count_nonzero(counts[:IGNORED]) < 2:
            raise DataError("The training masks hold fewer than two classes between them.")
        shares = ", ".join(f"{name} ({n / counts.sum():.1%})" for name, n in pixels.items())
        say(f"Found {len(dataset):,} images with masks. Training pixels: {shares}.")
        untrained = [name for name, count in pixels.items() if not count]
        if untrained:
            warn(f"No training mask has the class {', '.join(untrained)}.")

    def usual_limit(self, dataset: Dataset, training: Rows) -> float:
        return USUAL_MIN_DICE

    def may_rename(self, source: Source, names: Sequence[str]) -> bool:
        """Always, since masks need not hold every class. A value with no name is refused later."""
        return True

    def truth_arrays(self, dataset: Dataset) -> Iterable[NDArray[Any]]:
        return map(dataset.mask, range(len(dataset)))

    def batches(self, dataset: Dataset, rows: Rows, side: int) -> Batches:
        return Crops(dataset.pixels, dataset.mask, rows, side)

    def loss(self, outputs: Tensor, truths: Tensor) -> Tensor:
        """Cross-entropy, plus a soft Dice that gives rare classes as much say as common ones."""
        log_probabilities = outputs.contiguous().log_softmax(1)
        shares = _class_shares(truths, outputs.shape)
        counted = shares.sum(1, keepdim=True)
        entropy = -(shares * log_probabilities).sum() / counted.sum().clamp_min(1)
        probabilities, positions = log_probabilities.exp(), (0, 2, 3)
        true, predicted = shares.sum(positions), (probabilities * counted).sum(positions)
        missed = 1 - 2 * (probabilities * shares).sum(positions) / (true + predicted).clamp_min(1)
        present = true > 0
        return entropy + (missed * present).sum() / present.sum().clamp_min(1)

    def judge(self, draws: Draws, error_limit: float | None) -> Judged:
        assert error_limit is not None
        counted, dices = counted_classes(self.classes), []
        # Images differ in size, so each is a batch of its own.
        for logits, (truth,) in draws:
            (mean,) = functional.interpolate(
                logits.softmax(2).mean(0), truth.shape, mode="bilinear"
            )
            mask, sums = mean.argmax(0).byte().cpu().numpy(), MaskSums(counted)
            sums.add(mean.cpu().numpy(), mask)
            counts = confusion(mask, truth.cpu().numpy(), len(counted))
            dices.append((dice(counts, counted), sums.expected_dice()))
        errors, doubts = (1 - torch.tensor(dices)).unbind(1)
        return Judged(errors / max(1 - error_limit, LEAST_SLACK), doubts, float(errors.mean()))

    def guessing(self, validation: Batches) -> float:
        return 1


def _class_shares(masks: Tensor, shape: torch.Size) -> Tensor:
    """How much of each position of the (N, K, h, w) logits is of each class."""
    images, classes, height, width = shape
    pixels = functional.pixel_unshuffle(masks[:, None], masks.shape[1] // height)
    shares = torch.zeros(images, classes + 1, height, width, device=masks.device)
    shares.scatter_(1, pixels.long().clamp_max_(classes), 1 / pixels.shape[1], reduce="add")
    return shares[:, :classes]


@dataclass(frozen=True)
class Crops(Batches):
    """`inputs[row]` is an (H, W, C) image, and `labels(row)` its (H, W) mask."""

    side: int

    @property
    def visits(self) -> Rows:
        return np.repeat(self.rows, CROPS_AN_EPOCH)

    @property
    def inputs_an_image(self) -> float:
        areas = [np.prod(self.inputs[row].shape[:2]) for row in self.rows.tolist()]
        return max(1, float(np.mean(areas)) / self.side**2)

    def changed(self, change: Change) -> "Crops":
        rows = self.rows.tolist()
        images = [change(_centre(self.inputs[row])[None])[0] for row in rows]
        masks = [change(_centre(self.labels(row))[None])[0] for row in rows]
        return Crops(images, masks.__getitem__, np.arange(len(rows)), self.side)

    def take(self, rows: Rows, device: torch.device, zoom: bool = False) -> Batch:
        images, masks = zip(*(self._crop(row, zoom) for row in rows.tolist()), strict=True)
        return as_inputs(np.stack(images), device), torch.from_numpy(np.stack(masks)).to(device)

    def take_changed(self, rows: Rows, changes: Sequence[str], device: torch.device) -> Batch:
        # Zooming before the crop keeps all the detail, and a crop is shifted already.
        images, masks = self.take(rows, device, zoom="zoom" in changes)
        moves = [name for name in changes if name in MOVING and name not in ("zoom", "shift")]
        both = augment(torch.cat([images, masks[:, None]], 1), moves)
        return augment(both[:, :-1], [n for n in changes if n not in MOVING]), both[:, -1].byte()

    def in_order(self, size: int, device: torch.device) -> Iterator[Batch]:
        for row in self.rows.tolist():
            image, mask = _centre(self.inputs[row]), _centre(self.labels(row))
            image, mask = _padded(image, mask, *(side + -side % TILE_STEP for side in mask.shape))
            yield as_inputs(image[None], device), torch.from_numpy(mask[None]).to(device)

    def pixels(self, rows: Rows) -> Pixels:
        torch.manual_seed(0)
        return np.stack([self._crop(row, zoom=False)[0] for row in rows.tolist()])

    def _crop(self, row: int, zoom: bool) -> tuple[Pixels, Pixels]:
        image, mask = self.inputs[row], self.labels(row)
        strength, *place = torch.rand(3).tolist()
        seen = round(self.side * LARGEST_ZOOM ** (2 * strength - 1)) if zoom else self.side
        # A window may hang over the edge and is then moved inside, or edges would be rarely seen.
        top, left = (
            int(np.clip(at * (side - seen / 2) - seen / 4, 0, max(0, side - seen)))
            for at, side in zip(place, mask.shape, strict=True)
        )
        window = np.s_[top : top + seen, left : left + seen]
        image, mask = _padded(image[window], mask[window], seen, seen)
        size = (self.side, self.side)
        picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
        return (
            np.asarray(picture.resize(size, Image.Resampling.BILINEAR)).reshape(*size, -1),
            np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST)),
        )


def _centre(image: Pixels) -> Pixels:
    top, left = (max(0, side - LARGEST_JUDGED) // 2 for side in image.shape[:2])
    return image[top : top + LARGEST_JUDGED, left : left + LARGEST_JUDGED]


def _padded(image: Pixels, mask: Pixels, height: int, width: int) -> tuple[Pixels, Pixels]:
    extra = ((0, height - mask.shape[0]), (0, width - mask.shape[1]))
    return np.pad(image, (*extra, (0, 0)), "symmetric"), np.pad(
        mask, extra, constant_values=IGNORED
    )
