"""A mask and its doubtful regions, reduced to the size at which the page shows them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from demur.core.schemas.segmentation import DOUBT, SegmentationAssessment
from demur.images import Pixels
from demur.images.masks import colour_mask, decode_mask, encode_mask
from demur.models.predictor import Predictor
from demur.tasks.outputs.segmentation import found_classes

SIDE = 720


@dataclass(frozen=True)
class Layers:
    has_answer: bool
    found: Sequence[tuple[str, float]] = ()
    # Grey PNG files in base64, and the entropy that white stands for.
    mask: str = ""
    doubt: str = ""
    white_entropy: float = 0
    # The whole mask in colours, also in base64.
    download: str = ""


def gather(pixels: Pixels, reply: SegmentationAssessment, predictor: Predictor) -> Layers:
    if not (reply.mask and reply.maps and reply.map_ranges):
        return Layers(has_answer=False)
    return Layers(
        True,
        found_classes(reply),
        _reduced(reply.mask, Image.Resampling.NEAREST),
        _reduced(reply.maps[DOUBT], Image.Resampling.BOX),
        reply.map_ranges[DOUBT],
        colour_mask(reply.mask),
    )


def _reduced(grey: str, resampling: Image.Resampling) -> str:
    image = Image.fromarray(decode_mask(grey))
    image.thumbnail((SIDE, SIDE), resampling, reducing_gap=None)
    return encode_mask(np.asarray(image))
