"""Where a model's pixels lie in the upload, so that what it finds in them can be shown there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.core.arrays import Floats
from demur.images.decoded import Box


@dataclass(frozen=True)
class Placement:
    # Of the upright upload, at its full size.
    width: int
    height: int
    # The edges of the model's pixels, in shares of those. Padding reaches past 0 and 1.
    reach: Box = (0, 0, 1, 1)

    def reduced(self, longest_side: int) -> "Placement":
        """The same on a smaller copy of the upload."""
        scale = min(1, longest_side / max(self.width, self.height))
        width, height = (max(1, round(side * scale)) for side in (self.width, self.height))
        return Placement(width, height, self.reach)

    def in_upload(self, boxes: NDArray[np.floating]) -> Floats:
        """From (N, 4) edges in shares of the model's pixels, to the upload's pixels."""
        left, top, right, bottom = self.reach
        shares = np.tile([left, top], 2) + boxes * np.tile([right - left, bottom - top], 2)
        return np.asarray(shares.clip(0, 1) * np.tile([self.width, self.height], 2), np.float64)

    def without_padding(self, shape: tuple[int, ...]) -> Box:
        """The edges of what shows the upload, in an (h, w, ...) array over the model's pixels."""
        near, far = np.reshape(self.reach, (2, 2))
        shares = (np.array([[0, 0], [1, 1]]) - near) / (far - near)
        left, top, right, bottom = (shares.clip(0, 1) * shape[1::-1]).ravel().tolist()
        return left, top, right, bottom


@dataclass(frozen=True)
class SecondPixels:
    """The same upload as a cascade's second model takes it, made only if that model is asked."""

    make: Callable[[], NDArray[np.uint8]]
    # What is held in memory for that.
    held_bytes: int


class _Placed(np.ndarray[Any, np.dtype[np.uint8]]):
    """It travels as any other input does. An array that is made from it has no placement."""

    placement: Placement | None = None
    second: SecondPixels | None = None


def with_placement(
    pixels: NDArray[np.uint8], placement: Placement, second: SecondPixels | None = None
) -> NDArray[np.uint8]:
    placed = pixels.view(_Placed)
    placed.placement, placed.second = placement, second or second_of(pixels)
    return placed


def second_of(pixels: NDArray[Any]) -> SecondPixels | None:
    return pixels.second if isinstance(pixels, _Placed) else None


def placement_of(pixels: NDArray[Any]) -> Placement:
    """Pixels that no reader made are taken for the upload itself."""
    known = pixels.placement if isinstance(pixels, _Placed) else None
    return known or Placement(pixels.shape[1], pixels.shape[0])
