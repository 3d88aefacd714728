"""What the reader refuses before it decodes anything."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from demur.core.errors import ImageError, LimitError
from demur.core.settings import Settings

# At the peak of decoding: the image, and the copies that turning and converting it make.
# tests/service/images/worst_cases.py measures these and each format's own figures.
PLAIN_PIXEL_BYTES = 15
DEEP_SAMPLE_BYTES = 16
# Decoders and copies also spend memory on each row and column, which counts in a thin image.
LINE_BYTES = 64
LONGEST_SIDE = 1_000_000


@dataclass(frozen=True)
class ImageLimits:
    """Limits on one file. Infinite `megapixels` lift the limit on a side too."""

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

    def check_size(self, width: int, height: int) -> None:
        if width * height > self.megapixels * 1e6:
            raise LimitError(
                f"The image has {width:,} by {height:,} pixels, "
                f"more than the limit of {self.megapixels:g} megapixels.",
                code="too_many_pixels",
            )
        if max(width, height) > LONGEST_SIDE and math.isfinite(self.megapixels):
            raise LimitError(
                f"The image has {width:,} by {height:,} pixels, "
                f"more than the limit of {LONGEST_SIDE:,} on a side.",
                code="too_many_pixels",
            )

    def check_pixels(
        self, width: int, height: int, pixel_bytes: int = PLAIN_PIXEL_BYTES, other_bytes: int = 0
    ) -> None:
        """Refuse a size past the limits, or reserve the memory that decoding takes at its peak."""
        self.check_size(width, height)
        if self.reserve:
            self.reserve(width * height * pixel_bytes + (width + height) * LINE_BYTES + other_bytes)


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
