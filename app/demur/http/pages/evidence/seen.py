"""The image as the model saw it, after resizing."""

from dataclasses import dataclass
from typing import Self

from demur.images import Pixels, data_url


@dataclass(frozen=True)
class Seen:
    picture: str
    width: int
    height: int

    @classmethod
    def of(cls, pixels: Pixels) -> Self:
        return cls(data_url(pixels), pixels.shape[1], pixels.shape[0])
