"""How a picture of any size becomes the array that a model takes, or the tiles that it takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from demur.images.decoded import Box, Decoded, Picture
from demur.images.scaling import FreeShape, Resize, Scaling, Side, Size, resize_as_opencv

Pixels = NDArray[np.uint8]
# An (N, H, W, C) array, or (H, W, C) arrays that may differ in size.
Images = Pixels | Sequence[Pixels]
# A picture this many times longer than wide would take too much memory to scale whole.
MOST_ELONGATED = 20
# Tiles start, and are padded, at multiples of this: the largest stride of usual networks.
TILE_STEP = 32


class Layout(NamedTuple):
    """A picture is scaled whole, and laid on a canvas that may cut it off or pad it."""

    scaled: Size
    corner: tuple[int, int]
    canvas: Size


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
        None, description="Set for a model that takes its pixels as its library makes them."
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
        if self.free_shape and (self.resize != "pad" or self.tiled):
            raise ValueError("only a picture that is padded can have a free shape")
        if self.tiled and min(self.width, self.height) < 2 * (self.tile_margin or 0) + TILE_STEP:
            raise ValueError(f"a tile must be {TILE_STEP} pixels larger than its two margins")
        return self

    @property
    def tiled(self) -> bool:
        return self.tile_margin is not None

    @property
    def free_shape(self) -> FreeShape | None:
        """Set if each picture gets a shape of its own, which `shape` only bounds."""
        return self.scaling.free_shape if self.scaling else None

    @property
    def takes_any_size(self) -> bool:
        """Whether the network is given arrays of other shapes than `shape`."""
        return (self.tiled and not self.fixed_tiles) or self.free_shape is not None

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
        """Return an array of `shape`, unless the picture is to be tiled or has a free shape."""
        mode = "RGB" if self.colour == "rgb" else "L"
        image = picture.image.convert("L") if mode == "L" else picture.image
        if self.tiled:
            whole = image if image.mode == mode else image.convert(mode)
            return np.asarray(whole).reshape(image.height, image.width, -1)
        if self.scaling:
            canvas = self._scale_and_crop(image, mode, self.scaling, self._layout(picture))
        else:
            scaled, corner, size = self._layout(picture)
            canvas = _laid_on(resample(image, scaled, self._kept(picture)), mode, size, corner, 0)
        return np.asarray(canvas).reshape(canvas.height, canvas.width, -1)

    def reach(self, picture: Picture) -> Box:
        """The edges of what `apply` gives, in shares of the picture's width and height."""
        if self.tiled:
            return 0, 0, 1, 1
        left, top, right, bottom = self._kept(picture)
        (width, height), corner, canvas = self._layout(picture)
        # What is kept lies in the middle, and this much of the picture is one of its new pixels.
        kept_x = (right - left) / (picture.box[2] - picture.box[0])
        kept_y = (bottom - top) / (picture.box[3] - picture.box[1])
        step_x, step_y = kept_x / width, kept_y / height
        left, top = (1 - kept_x) / 2 - corner[0] * step_x, (1 - kept_y) / 2 - corner[1] * step_y
        return left, top, left + canvas[0] * step_x, top + canvas[1] * step_y

    def _kept(self, picture: Picture) -> Box:
        """The part that is scaled. A library scales the whole picture, and crops it later."""
        if self.scaling or self.resize != "crop":
            return picture.box
        left, top, right, bottom = picture.box
        scale = max(self.width / (right - left), self.height / (bottom - top))
        spare_x = max(0.0, right - left - self.width / scale) / 2
        spare_y = max(0.0, bottom - top - self.height / scale) / 2
        return left + spare_x, top + spare_y, right - spare_x, bottom - spare_y

    def _layout(self, picture: Picture) -> Layout:
        size = canvas = (self.width, self.height)
        if self.scaling:
            size = self.scaling.size_for(*picture.image.size, self.resize)
            if self.free_shape:
                canvas = self.free_shape.padded(size[0]), self.free_shape.padded(size[1])
            x, y = (-self.scaling.margin(size[axis] - canvas[axis]) for axis in (0, 1))
            return Layout(size, (x, y), canvas)
        if self.resize == "pad":
            left, top, right, bottom = picture.box
            scale = min(self.width / (right - left), self.height / (bottom - top))
            size = scaled_size(picture.box, scale)
        return Layout(size, ((self.width - size[0]) // 2, (self.height - size[1]) // 2), canvas)

    def _scale_and_crop(
        self, image: Image.Image, mode: str, scaling: Scaling, layout: Layout
    ) -> Image.Image:
        (width, height), corner, size = layout
        interpolation = Image.Resampling[scaling.interpolation.upper()]
        if scaling.library == "ultralytics":
            scaled = resize_as_opencv(image, (width, height))
        elif max(image.size) <= MOST_ELONGATED * min(image.size):
            scaled = image.resize((width, height), interpolation)
        else:
            # Only the part that is kept is scaled, so it differs a little from the library's.
            left, top = -corner[0], -corner[1]
            x0, x1 = max(left, 0), min(left + size[0], width)
            y0, y1 = max(top, 0), min(top + size[1], height)
            box = (
                x0 * image.width / width,
                y0 * image.height / height,
                x1 * image.width / width,
                y1 * image.height / height,
            )
            scaled = image.resize((x1 - x0, y1 - y0), interpolation, box, reducing_gap=4)
            corner = (x0 - left, y0 - top)
        fill = scaling.fill * (self.shape[2] // len(scaling.fill))
        return _laid_on(scaled, mode, size, corner, fill)


def _laid_on(
    image: Image.Image, mode: str, size: Size, corner: tuple[int, int], fill: int | tuple[int, ...]
) -> Image.Image:
    if (image.size, image.mode, corner) == (size, mode, (0, 0)):
        return image
    canvas = Image.new(mode, size, fill)
    canvas.paste(image, corner)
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
