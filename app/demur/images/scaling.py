"""Scaling a picture exactly as the library that a model came from does it."""

from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field

Side = Annotated[int, Field(ge=1, le=4096)]
Resize = Literal["crop", "pad", "stretch"]
Byte = Annotated[int, Field(ge=0, le=255)]
Size = tuple[int, int]
# OpenCV's weights are whole numbers that sum to this.
WHOLE_WEIGHT = 2**11
# So few stay in the processor's cache.
ROWS_AT_ONCE = 16


class FreeShape(BaseModel):
    """For a network that takes any size, and so gets no more padding than it needs."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    step: Side = Field(description="The sides that it takes are multiples of this.")
    least: Side = Field(description="The shortest side that it takes.")
    shorter_side: Side | None = Field(None, description="What a picture's shorter side is held to.")

    def padded(self, side: int) -> int:
        return max(self.least, side + -side % self.step)


class Scaling(BaseModel):
    """How a library scales the whole picture, before the model's pixels are cut from its centre."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    library: Literal["transformers", "timm", "ultralytics"] = Field(
        description="Whose rounding is followed."
    )
    width: Side
    height: Side
    interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
    fill: tuple[Byte, ...] = Field((0,), description="The colour around a picture too small.")
    free_shape: FreeShape | None = Field(None, exclude_if=lambda shape: shape is None)

    def size_for(self, width: int, height: int, resize: Resize) -> Size:
        """The size of a scaled picture, which covers this size, fits in it, or is stretched."""
        if resize == "stretch":
            return self.width, self.height
        if self.free_shape and self.free_shape.shorter_side:
            return _by_shorter_side(width, height, self.free_shape.shorter_side, self.width)
        if resize == "crop" and self.width == self.height:
            shorter = min(width, height)
            return int(self.width * width / shorter), int(self.width * height / shorter)
        if self.library == "ultralytics" and resize == "pad":
            # A side that ends in a half may round the other way after a division.
            scale = min(self.width / width, self.height / height)
            return max(1, round(width * scale)), max(1, round(height * scale))
        ratio = (min if resize == "crop" else max)(width / self.width, height / self.height)
        return max(1, round(width / ratio)), max(1, round(height / ratio))

    def margin(self, spare: int) -> int:
        """How many of `spare` pixels are cut from the left or top. A negative number are added."""
        if self.library == "transformers":
            return spare // 2
        return round(spare / 2) if spare > 0 else -(-spare // 2)


def _by_shorter_side(width: int, height: int, wanted: int, longest: int) -> Size:
    """The shorter side becomes `wanted`, or less if the other would then pass `longest`."""
    shorter, longer = sorted((width, height))
    exact = longest * shorter / longer if longer / shorter * wanted > longest else wanted
    if round(exact) == shorter and longer <= 2 * longest:
        return width, height
    sides = max(1, round(exact)), int(exact * longer / shorter)
    return sides if width < height else (sides[1], sides[0])


def resize_as_opencv(image: Image.Image, size: Size) -> Image.Image:
    """OpenCV's linear resize, to the last bit.

    Pillow's blurs a picture that it reduces. OpenCV only blends the four nearest pixels, so a
    detector that learned from its pictures knows sharper ones.
    """
    if image.size == size:
        return image
    pixels = np.asarray(image).reshape(image.height, -1)
    channels = pixels.shape[1] // image.width
    columns, across = _neighbours(image.width, size[0])
    rows, down = _neighbours(image.height, size[1])
    # With the channels side by side in a row, each step is one long run of numbers.
    columns = (channels * columns[..., None] + np.arange(channels)).reshape(2, -1)
    across = across.repeat(channels, axis=1)
    scaled = np.empty((size[1], columns.shape[1]), np.uint8)
    for first in range(0, size[1], ROWS_AT_ONCE):
        some = slice(first, first + ROWS_AT_ONCE)
        above_and_below = pixels[rows[:, some]]
        blended = above_and_below.take(columns[0], axis=2) * across[0]
        blended += above_and_below.take(columns[1], axis=2) * across[1]
        blended >>= 4
        blended *= down[:, some, None]
        blended >>= 16
        scaled[some] = (blended[0] + blended[1] + 2) >> 2
    return Image.frombytes(image.mode, size, scaled.tobytes())


def _neighbours(before: int, after: int) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """For each new pixel along an axis, the two old ones around it, and their weights."""
    centres = ((np.arange(after) + 0.5) * (1 / (after / before)) - 0.5).astype(np.float32)
    first = np.floor(centres)
    weights = np.rint(WHOLE_WEIGHT * np.array([1 - (centres - first), centres - first]))
    places = np.array([first, first + 1]).clip(0, before - 1)
    return places.astype(np.int64), weights.astype(np.int32)
