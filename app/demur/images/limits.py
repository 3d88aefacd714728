"""What the reader refuses before it decodes anything."""

from collections.abc import Callable
from dataclasses import dataclass

from demur.errors import ImageError, LimitError
from demur.settings import Settings

# At the peak of decoding: the image, and the copies that turning and converting it make.
PLAIN_PIXEL_BYTES = 12
DEEP_SAMPLE_BYTES = 16


@dataclass(frozen=True)
class ImageLimits:
    megabytes: float = 50
    megapixels: float = 64
    # Told how much memory decoding will take, before it starts; it may refuse by raising.
    reserve: Callable[[int], None] | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> "ImageLimits":
        return cls(settings.max_image_mb, settings.max_megapixels)

    def check_bytes(self, size: int) -> None:
        if size > self.megabytes * 1e6:
            raise LimitError(
                f"The file is larger than the limit of {self.megabytes:g} MB an image.",
                code="image_too_large",
            )

    def check_pixels(self, width: int, height: int, pixel_bytes: int = PLAIN_PIXEL_BYTES) -> None:
        if width * height > self.megapixels * 1e6:
            raise LimitError(
                f"The image has {width:,} by {height:,} pixels, "
                f"more than the limit of {self.megapixels:g} megapixels.",
                code="too_many_pixels",
            )
        if self.reserve:
            self.reserve(width * height * pixel_bytes)


def check_one_frame(frames: int, kind: str) -> None:
    if frames > 1:
        raise ImageError(
            f"This {kind} file holds several pages or frames; send each as an image of its own.",
            code="multiple_frames",
        )


def missing_extra(kind: str, extra: str) -> ImageError:
    return ImageError(
        f"Reading {kind} needs Demur's '{extra}' extra: run pip install \".[{extra}]\" "
        "in its checkout.",
        code="missing_extra",
    )
