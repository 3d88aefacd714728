"""Uploads to pixels, within the memory that the backlog has room for."""

from collections.abc import Sequence
from contextlib import suppress

from demur.core.errors import DemurError, ImageError, LimitError
from demur.images import Pixels
from demur.models.predictor import Predictor
from demur.serving.capacity import Reservation, Workers
from demur.serving.request import Upload

THUMBNAIL_BYTES = 2**15


async def decode_uploads(
    predictor: Predictor, uploads: Sequence[Upload], reservation: Reservation, workers: Workers
) -> list[Pixels | DemurError]:
    """The model's input for each upload, or the reason why it cannot be read."""
    model_input, limits = predictor.input, predictor.limits
    reservation.take(size=len(uploads) * model_input.memory_before_reading())
    if len(uploads) == 1 and uploads[0].size <= THUMBNAIL_BYTES and not uploads[0].scores:
        with suppress(LimitError):
            tiny = model_input.read_if_tiny(uploads[0].read(), limits)
            if tiny is not None:
                return [tiny]
    so_far = []

    def read(upload: Upload) -> Pixels | DemurError:
        try:
            with reservation.decoding(limits) as reserving:
                so_far.append(model_input.read(upload.read(), reserving, upload.scores))
        except (ImageError, LimitError) as error:
            return error.detached()
        reservation.take(size=model_input.memory_after_reading(so_far, limits))
        return so_far[-1]

    return await workers.run(lambda: [read(upload) for upload in uploads], reservation.has_left)
