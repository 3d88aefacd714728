"""A coarse map of heat as a picture that fits over the upload, in greys or in colours."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from demur.core.arrays import Floats
from demur.images.decoded import to_bytes
from demur.images.masks import decode_mask, encode_mask
from demur.images.placement import Placement
from demur.images.studies import contact_sheet

# Heat that varies by less is only rounding, and must not be stretched from black to white.
LEAST_SPAN = 1e-4
# Red, green, blue and opacity. They differ in lightness, and on the axis from blue to yellow,
# which nearly all colour-blind people see. The image shows through both.
COLD, HOT = (0, 20, 90, 150), (255, 230, 0, 130)


def draw_heatmap(heat: Floats, placement: Placement) -> str:
    """Return a grey PNG in base64 of the upload's size, from (h, w) values over `reach`.

    The hottest place is white. The coldest is black, as is all that the model did not see.
    """
    left, top, right, bottom = map(round, placement.in_upload(np.array([[0.0, 0, 1, 1]]))[0])
    size = max(1, right - left), max(1, bottom - top)
    box = placement.without_padding(heat.shape)

    heat = np.nan_to_num(heat, posinf=0, neginf=0)
    shown = heat[int(box[1]) : math.ceil(box[3]), int(box[0]) : math.ceil(box[2])]
    low, high = float(shown.min()), float(shown.max())
    whole = Image.new("L", (placement.width, placement.height))
    if high - low > LEAST_SPAN:
        greys = Image.fromarray(to_bytes(heat, (low, high)))
        whole.paste(greys.resize(size, Image.Resampling.BILINEAR, box), (left, top))
    return encode_mask(np.asarray(whole))


def colour_heatmaps(texts: Sequence[str], longest_side: int) -> bytes:
    """Return a PNG file to lay over a case's images. Its palette indices are the greys."""
    maps = [Image.fromarray(decode_mask(text)) for text in texts]
    image, file = contact_sheet(maps, longest_side), io.BytesIO()
    image.thumbnail((longest_side, longest_side), Image.Resampling.BILINEAR)
    image.putpalette(np.linspace(COLD, HOT, 256).astype(np.uint8).tobytes(), "RGBA")
    image.save(file, "PNG")
    return file.getvalue()
