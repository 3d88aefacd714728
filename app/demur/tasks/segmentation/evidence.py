"""What the upload page draws: a mask and its doubtful regions, reduced to the page's size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from demur.images.masks import colour_mask, decode_mask, encode_mask
from demur.tasks.segmentation.dice import counted_classes
from demur.tasks.segmentation.schemas import DOUBT, SegmentationAssessment

PREVIEW_SIDE = 720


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


def found_classes(reply: SegmentationAssessment) -> list[tuple[str, float]]:
    """The classes in the mask with their areas, largest first and without the background."""
    areas = zip(reply.areas.items(), counted_classes(reply.classes), strict=True)
    found = [(name, area) for (name, area), counts in areas if area and counts]
    return sorted(found, key=lambda pair: -pair[1])


def mask_layers(reply: SegmentationAssessment) -> Layers:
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
    image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE), resampling, reducing_gap=None)
    return encode_mask(np.asarray(image))
