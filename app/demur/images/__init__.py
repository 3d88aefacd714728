"""The one image reader, shared by training and serving: bytes in, the model's pixels out."""

from demur.images.encoding import data_url
from demur.images.limits import ImageLimits
from demur.images.preprocessing import Pixels, Preprocessing
from demur.images.reader import ImageInput, decode, read_pixels, read_preview

__all__ = [
    "ImageInput",
    "ImageLimits",
    "Pixels",
    "Preprocessing",
    "data_url",
    "decode",
    "read_pixels",
    "read_preview",
]
