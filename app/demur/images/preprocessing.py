"""How a picture of any size becomes the array that a model takes."""

from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from demur.images.decoded import Box, Picture

Pixels = NDArray[np.uint8]
Side = Annotated[int, Field(ge=1, le=4096)]
Resize = Literal["crop", "pad", "stretch"]


class Preprocessing(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    width: Side
    height: Side
    colour: Literal["rgb", "grey"] = "rgb"
    resize: Resize = Field("crop", description="What happens to a picture of another shape.")
    intensity_range: tuple[FiniteFloat, FiniteFloat] | None = Field(
        None, description="The values that are black and white in files of more than 8 bits."
    )

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.intensity_range and self.intensity_range[0] >= self.intensity_range[1]:
            raise ValueError("intensity_range must rise from black to white")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3 if self.colour == "rgb" else 1

    def apply(self, picture: Picture) -> Pixels:
        """Return an array of `shape`."""
        mode = "RGB" if self.colour == "rgb" else "L"
        image = picture.image.convert("L") if mode == "L" else picture.image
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


def scaled_size(box: Box, scale: float) -> tuple[int, int]:
    left, top, right, bottom = box
    return max(1, round((right - left) * scale)), max(1, round((bottom - top) * scale))


def resample(image: Image.Image, size: tuple[int, int], box: Box) -> Image.Image:
    return image.resize(size, Image.Resampling.BICUBIC, box, reducing_gap=4)
