"""Uploads to pixels, within the memory that the backlog has room for."""

import math
from collections.abc import Sequence
from dataclasses import replace

from demur.core.errors import DemurError, ImageError, LimitError
from demur.http.uploads import Upload
from demur.images import ImageLimits, Pixels, read_pixels
from demur.images.reader import identify
from demur.models.predictor import Predictor
from demur.serving.backlog import Reservation
from demur.serving.workers import Workers

THUMBNAIL_BYTES = 2**15
THUMBNAIL_PIXELS = 128**2


async def decode_uploads(
    predictor: Predictor, uploads: Sequence[Upload], reservation: Reservation, workers: Workers
) -> list[Pixels | DemurError]:
    """The pixels of each upload, or the reason why it cannot be read."""
    form, kept = predictor.bundle.manifest.preprocessing, 0
    if not form.tiled:
        reservation.take(size=len(uploads) * math.prod(form.shape))
    if thumbnail := _read_if_thumbnail(predictor, uploads):
        return thumbnail

    def read(upload: Upload) -> Pixels | DemurError:
        nonlocal kept
        try:
            with reservation.decoding(predictor.limits) as limits:
                pixels = read_pixels(upload.read(), form, limits)
        except (ImageError, LimitError) as error:
            return error.detached()
        if form.tiled:
            area = math.prod(pixels.shape[:2])
            kept += area
            _check_total(kept, predictor.limits)
            reservation.take(size=pixels.nbytes + area)  # Its mask grows while others run.
        return pixels

    return await workers.run(lambda: [read(upload) for upload in uploads], reservation.has_left)


def _check_total(pixels: int, limits: ImageLimits) -> None:
    """Images that keep their own size share one limit, since a small file can hold a huge one."""
    if pixels > limits.megapixels * 1e6:
        raise LimitError(
            f"The images together have more than the limit of {limits.megapixels:g} megapixels; "
            "send fewer at once.",
            code="too_many_pixels",
        )


def _read_if_thumbnail(
    predictor: Predictor, uploads: Sequence[Upload]
) -> list[Pixels | DemurError] | None:
    """One tiny PNG or JPEG takes less time to decode than to hand to another thread."""
    form, limits = predictor.bundle.manifest.preprocessing, predictor.limits
    if len(uploads) != 1 or uploads[0].size > THUMBNAIL_BYTES:
        return None
    limits = replace(limits, megapixels=min(limits.megapixels, THUMBNAIL_PIXELS / 1e6))
    try:
        data = uploads[0].read()
        if identify(data) in ("PNG", "JPEG") and form.width * form.height <= THUMBNAIL_PIXELS:
            return [read_pixels(data, form, limits)]
    except (ImageError, LimitError):
        pass  # It is read again in a thread, with the full limits.
    return None
