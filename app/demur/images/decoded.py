"""What a decoder returns, and how that becomes an upright, opaque, 8-bit picture."""

import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageCms

from demur.core.errors import ImageError

IntensityRange = tuple[float, float]
Box = tuple[float, float, float, float]

# With no range on record: the value that is white, by an image's peak. A peak that fills much of a
# usual depth keeps that depth's white. From one row to the next white rises smoothly, so that a
# small change of values is a small change of pixels.
WHITE_BY_PEAK = {
    1: 1,
    16: 16,
    32: 255,
    255: 255,
    511: 4_095,
    4_095: 4_095,
    16_383: 16_383,
    32_767: 65_535,
    65_535: 65_535,
}
# One pixel in so many may be hot or dead.
PIXELS_A_STRAY = 10_000
FEWEST_PIXELS_FOR_A_STRAY = 100

# EXIF orientation -> (swap the axes, then mirror left to right, then top to bottom)
ORIENTATIONS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


@dataclass(frozen=True)
class DeepPixels:
    """More than 8 bits a sample: (H, W, 1 or 3) values that still need an intensity range."""

    values: NDArray[Any]
    alpha: NDArray[np.uint8] | None = None
    white_is_zero: bool = False
    # The range to use when the bundle records none, if the format suggests one.
    fallback_range: IntensityRange | None = None
    # Whether the values have been multiplied by the alpha.
    premultiplied: bool = False

    @classmethod
    def from_array(cls, array: NDArray[Any], bits: int | None = None) -> "DeepPixels":
        """Take (H, W), or (H, W, C) for grey or RGB with or without alpha.

        `bits` is the depth of unsigned samples that do not fill their type.
        """
        array = array[..., None] if array.ndim == 2 else array
        if array.ndim != 3 or not 1 <= array.shape[2] <= 4 or array.dtype.kind not in "uif":
            raise ImageError(
                f"Pixels of shape {array.shape} and type {array.dtype} are not a grey or RGB image."
            )
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ImageError("The image holds pixels that are NaN or infinite.")
        if array.shape[2] in (1, 3):
            return cls(array)
        opaque = 1.0 if array.dtype.kind == "f" else float(np.iinfo(array.dtype).max)
        if bits and array.dtype.kind == "u":
            opaque = 2.0**bits - 1
        return cls(array[..., :-1], to_bytes(array[..., -1], (0, opaque)))

    def extremes(self) -> IntensityRange:
        """The lowest and highest value to allow for. A DICOM file's padding is left out."""
        return self.fallback_range or (float(self.values.min()), float(self.values.max()))

    def range_for(self, recorded: IntensityRange | None) -> IntensityRange:
        low, high = float(self.values.min()), float(self.values.max())
        is_float = self.values.dtype.kind == "f"
        # Both of these are 8-bit pictures saved wider, whatever camera the bundle knows.
        if self.values.dtype == np.uint16 and not (self.values % 257).any():
            return 0, 65_535
        if is_float and low >= 0 and high <= 1 and (recorded is None or recorded[1] > 2):
            return 0, 1
        if recorded is not None and (is_float or recorded[1] > 2):
            return recorded
        if self.fallback_range is not None:
            return self.fallback_range
        if self.values.dtype == np.int8:
            return -128, 127
        low, high = extremes_but_strays(self.values)
        black = min(0, low)
        return black, black + _white_for(max(high - black, 1 if is_float else 255))

    def to_image(self, recorded: IntensityRange | None) -> Image.Image:
        return self.between(self.range_for(recorded))

    def between(self, window: IntensityRange) -> Image.Image:
        pixels = to_bytes(self.values, window)
        if self.premultiplied and self.alpha is not None:
            # In whole numbers, as Pillow does it for 8-bit files.
            divided = pixels * np.uint16(255) // self.alpha.clip(1)[..., None]
            pixels = divided.clip(0, 255).astype(np.uint8)
        if self.white_is_zero:
            pixels = 255 - pixels
        if self.alpha is not None:
            pixels = np.dstack([pixels, self.alpha])
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def extremes_but_strays(values: NDArray[Any]) -> IntensityRange:
    """The lowest and highest of (N,), (H, W) or (H, W, C) values, less a few stray pixels."""
    pixels = math.prod(values.shape[:2])
    strays = math.ceil(pixels / PIXELS_A_STRAY) if pixels >= FEWEST_PIXELS_FOR_A_STRAY else 0
    left_out = strays * (values.size // pixels)
    ends = [left_out, -1 - left_out]
    low, high = np.partition(values, ends, axis=None)[ends]
    return float(low), float(high)


def _white_for(peak: float) -> float:
    peaks, whites = np.log2(list(WHITE_BY_PEAK.items())).T
    return max(peak, round(2 ** float(np.interp(math.log2(peak), peaks, whites)), 6))


def to_bytes(values: NDArray[Any], between: IntensityRange) -> NDArray[np.uint8]:
    low, high = between
    scaled = values.astype(np.float32)
    scaled -= low
    scaled *= 255 / (high - low) if high > low else 0
    return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)


@dataclass(frozen=True)
class Picture:
    """An upright L or RGB image, of which `box` is the content."""

    image: Image.Image
    box: Box


@dataclass(frozen=True)
class Decoded:
    content: Image.Image | DeepPixels
    orientation: int = 1
    icc_profile: bytes | None = None
    # A JPEG reduced by its decoder ends in a part of a pixel.
    exact_size: tuple[float, float] | None = None
    # And this is its size in the file.
    full_size: tuple[int, int] | None = None
    # For a deep file that was shown through its own window: its values, and that window.
    # A reviewer may choose another.
    before_window: DeepPixels | None = None
    own_window: IntensityRange | None = None
    # A pixel's height over its width.
    pixel_aspect: float = 1

    @property
    def upright_size(self) -> tuple[int, int]:
        """The file's own width and height, once it is turned upright."""
        content = self.content
        size = content.values.shape[1::-1] if isinstance(content, DeepPixels) else content.size
        width, height = self.full_size or size
        is_turned = self.orientation in ORIENTATIONS and ORIENTATIONS[self.orientation][0]
        return (height, width) if is_turned else (width, height)

    @property
    def held_bytes(self) -> int:
        """About the memory that it takes. Pillow stores a colour pixel in four bytes."""
        return sum(
            each.values.nbytes if isinstance(each, DeepPixels) else 4 * math.prod(each.size)
            for each in (self.content, self.before_window)
            if each is not None
        )

    def with_square_pixels(self, picture: Picture) -> Picture:
        """Its picture in true proportions. The finer axis shrinks, so that no memory is added."""
        if self.pixel_aspect == 1:
            return picture
        width, height = picture.image.size
        scales = min(1, 1 / self.pixel_aspect), min(1, self.pixel_aspect)
        size = max(1, round(width * scales[0])), max(1, round(height * scales[1]))
        return Picture(picture.image.resize(size, Image.Resampling.BICUBIC), (0, 0, *size))

    def picture(self, intensity_range: IntensityRange | None) -> Picture:
        content = self.content
        image = content.to_image(intensity_range) if isinstance(content, DeepPixels) else content
        image = _opaque_srgb(image, self.icc_profile)
        width, height = self.exact_size or image.size
        swap, mirror, flip = ORIENTATIONS.get(self.orientation, (False, False, False))
        if swap:
            image, width, height = image.transpose(Image.Transpose.TRANSPOSE), height, width
        if mirror:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if flip:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        left = image.width - width if mirror else 0
        top = image.height - height if flip else 0
        return Picture(image, (left, top, left + width, top + height))


def _opaque_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Convert to sRGB, and show white where the image is transparent, as a viewer would."""
    plain = "L" if image.mode in ("1", "L", "LA") else "RGB"
    transparency = None
    if image.has_transparency_data:
        image = image if image.mode == plain + "A" else image.convert(plain + "A")
        transparency = ImageChops.invert(image.getchannel("A"))
    if image.mode not in (plain, "CMYK", "LAB"):
        image = image.convert(plain)
    if icc_profile:
        try:
            profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
        except (ImageCms.PyCMSError, OSError):
            pass  # Viewers, too, show a picture whose profile is broken.
    if image.mode != plain:
        image = image.convert(plain)
    if transparency is not None:
        # In place, to stay within the memory reserved; dropping the alpha made this a copy.
        image.paste("white", mask=transparency)
    return image
