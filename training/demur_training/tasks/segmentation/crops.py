"""Images of any size with their masks, as batches of random crops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from demur.images import IGNORED, TILE_STEP, Pixels
from demur_training.data.dataset import Rows
from demur_training.networks.batches import (
    LARGEST_ZOOM,
    MOVING,
    Batch,
    Batches,
    Change,
    as_inputs,
    augment,
)

# Validation sees the centre of a larger image.
LARGEST_JUDGED = 512
# Of each image, whatever its size: the promise is about images, not pixels.
CROPS_AN_EPOCH = 3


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
