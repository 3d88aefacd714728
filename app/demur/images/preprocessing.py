"""How a picture of any size becomes the array that a model takes, or the tiles that it takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from demur.images.decoded import Box, Decoded, Picture

Pixels = NDArray[np.uint8]
# An (N, H, W, C) array, or (H, W, C) arrays that may differ in size.
Images = Pixels | Sequence[Pixels]
Side = Annotated[int, Field(ge=1, le=4096)]
Resize = Literal["crop", "pad", "stretch"]
Byte = Annotated[int, Field(ge=0, le=255)]
# A picture this many times longer than wide would take too much memory to scale whole.
MOST_ELONGATED = 20
# Tiles start, and are padded, at multiples of this: the largest stride of usual networks.
TILE_STEP = 32


class Scaling(BaseModel):
    """How a library scales the whole picture, before the model's pixels are cut from its centre."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    library: Literal["transformers", "timm"] = Field(description="Whose rounding is followed.")
    width: Side
    height: Side
    interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
    fill: tuple[Byte, ...] = Field((0,), description="The colour around a picture too small.")

    def size_for(self, width: int, height: int, resize: Resize) -> tuple[int, int]:
        """The size of a scaled picture, which covers this size, fits in it, or is stretched."""
        if resize == "stretch":
            return self.width, self.height
        if resize == "crop" and self.width == self.height:
            shorter = min(width, height)
            return int(self.width * width / shorter), int(self.width * height / shorter)
        ratio = (min if resize == "crop" else max)(width / self.width, height / self.height)
        return max(1, round(width / ratio)), max(1, round(height / ratio))

    def margin(self, spare: int) -> int:
        """How many of `spare` pixels are cut from the left or top. A negative number are added."""
        if self.library == "transformers":
            return spare // 2
        return round(spare / 2) if spare > 0 else -(-spare // 2)


class Preprocessing(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    width: Side
    height: Side
    colour: Literal["rgb", "grey"] = "rgb"
    resize: Resize = Field("crop", description="What happens to a picture of another shape.")
    intensity_range: tuple[FiniteFloat, FiniteFloat] | None = Field(
        None, description="The values that are black and white in files of more than 8 bits."
    )
    scaling: Scaling | None = Field(
        None, description="Set for a model that takes its pixels as transformers or timm make them."
    )
    tile_margin: int | None = Field(
        None,
        ge=0,
        description="If set, a picture keeps its size and is cut into tiles of at most `width` by "
        "`height`. Where two meet, each reaches this many pixels into the other's part.",
        exclude_if=lambda margin: margin is None,
    )
    fixed_tiles: bool = Field(
        False,
        description="Whether the network takes only tiles of exactly that size.",
        exclude_if=lambda fixed: not fixed,
    )

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.intensity_range and self.intensity_range[0] >= self.intensity_range[1]:
            raise ValueError("intensity_range must rise from black to white")
        if self.scaling and len(self.scaling.fill) not in (1, self.shape[2]):
            raise ValueError("fill must have one value, or one for each channel")
        if self.tiled and min(self.width, self.height) < 2 * (self.tile_margin or 0) + TILE_STEP:
            raise ValueError(f"a tile must be {TILE_STEP} pixels larger than its two margins")
        return self

    @property
    def tiled(self) -> bool:
        return self.tile_margin is not None

    @property
    def takes_any_size(self) -> bool:
        """Whether the network is given arrays of other shapes than `shape`."""
        return self.tiled and not self.fixed_tiles

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3 if self.colour == "rgb" else 1

    @property
    def wanted_side(self) -> int | None:
        """The side that a decoder's short cuts must do justice to. None allows no short cuts."""
        return None if self.scaling or self.tiled else max(self.width, self.height)

    def picture(self, decoded: Decoded) -> Picture:
        """The picture to `apply` this to. With `scaling`, a colour profile is ignored."""
        if self.scaling:
            decoded = replace(decoded, icc_profile=None)
        picture = decoded.picture(self.intensity_range)
        # A mask must fit the file's own rows and columns.
        return picture if self.tiled else decoded.with_square_pixels(picture)

    def apply(self, picture: Picture) -> Pixels:
        """Return an array of `shape`, or of the picture's own size if it is to be tiled."""
        mode = "RGB" if self.colour == "rgb" else "L"
        image = picture.image.convert("L") if mode == "L" else picture.image
        if self.tiled:
            whole = image if image.mode == mode else image.convert(mode)
            return np.asarray(whole).reshape(image.height, image.width, -1)
        if self.scaling:
            return np.asarray(self._scale_and_crop(image, mode, self.scaling)).reshape(self.shape)
        left, top, right, bottom = box = picture.box
        scales = (self.width / (right - left), self.height / (bottom - top))
        size = (self.width, self.height)
        if self.resize == "crop":
            spare_x = max(0.0, right - left - self.width / max(scales)) / 2
            spare_y = max(0.0, bottom - top - self.height / max(scales)) / 2
            box = (left + spare_x, top + spare_y, right - spare_x, bottom - spare_y)
        elif self.resize == "pad":
            size = scaled_size(box, min(scales))

        canvas = Image.new(mode, (self.width, self.height))
        corner = ((self.width - size[0]) // 2, (self.height - size[1]) // 2)
        canvas.paste(resample(image, size, box), corner)
        return np.asarray(canvas).reshape(self.shape)

    def _scale_and_crop(self, image: Image.Image, mode: str, scaling: Scaling) -> Image.Image:
        width, height = scaling.size_for(*image.size, self.resize)
        left, top = scaling.margin(width - self.width), scaling.margin(height - self.height)
        interpolation = Image.Resampling[scaling.interpolation.upper()]
        if max(image.size) <= MOST_ELONGATED * min(image.size):
            scaled, corner = image.resize((width, height), interpolation), (-left, -top)
        else:
            # Only the part that is kept is scaled, so it differs a little from the library's.
            x0, x1 = max(left, 0), min(left + self.width, width)
            y0, y1 = max(top, 0), min(top + self.height, height)
            box = (
                x0 * image.width / width,
                y0 * image.height / height,
                x1 * image.width / width,
                y1 * image.height / height,
            )
            scaled = image.resize((x1 - x0, y1 - y0), interpolation, box, reducing_gap=4)
            corner = (x0 - left, y0 - top)
        fill = scaling.fill * (self.shape[2] // len(scaling.fill))
        canvas = Image.new(mode, (self.width, self.height), fill)
        canvas.paste(scaled, corner)
        return canvas


def scaled_size(box: Box, scale: float) -> tuple[int, int]:
    left, top, right, bottom = box
    return max(1, round((right - left) * scale)), max(1, round((bottom - top) * scale))


def resample(image: Image.Image, size: tuple[int, int], box: Box) -> Image.Image:
    return image.resize(size, Image.Resampling.BICUBIC, box, reducing_gap=4)


@dataclass(frozen=True)
class Tile:
    """The cores of an image's tiles cover it exactly once. The rest of a tile is context."""

    pixels: Pixels
    # The core's rows and columns in the image, and its first row and column in the tile.
    rows: slice
    columns: slice
    top: int
    left: int


def cut_tiles(image: Pixels, form: Preprocessing) -> Iterator[Tile]:
    """From (H, W, C) bytes. A tile that is too small is filled up with its mirror image."""
    margin = form.tile_margin or 0
    down = _spans(image.shape[0], form.height, margin)
    across = _spans(image.shape[1], form.width, margin)
    for (top, rows), (left, columns) in product(down, across):
        part = image[top : top + form.height, left : left + form.width]
        height, width, _ = part.shape
        if form.fixed_tiles:
            below, beside = form.height - height, form.width - width
        else:
            below, beside = -height % TILE_STEP, -width % TILE_STEP
        pixels = np.pad(part, ((0, below), (0, beside), (0, 0)), "symmetric")
        yield Tile(pixels, rows, columns, rows.start - top, columns.start - left)


def _spans(length: int, side: int, margin: int) -> list[tuple[int, slice]]:
    """Where each tile starts along one axis, and its core."""
    # A network answers alike only for shifts that are multiples of its stride.
    step = (side - 2 * margin) // TILE_STEP * TILE_STEP
    starts = range(0, max(0, length - side) + step, step)
    edges = [0, *(start + margin for start in starts[1:]), length]
    return [(start, slice(*edges[number : number + 2])) for number, start in enumerate(starts)]
